"""Where arrays live, and the little that `DeviceArray` needs of a device."""

import weakref
from typing import NamedTuple, Protocol

DEFAULT_STREAM = 0


class Place(NamedTuple):
    """A platform ("cpu", "cuda", "hip", "metal") and which of its devices."""

    platform: str
    ordinal: int = 0

    def __str__(self) -> str:
        return self.platform if self in (HOST, METAL) else f"{self.platform}:{self.ordinal}"


HOST = Place("cpu")
METAL = Place("metal")


class Memory(Protocol):
    """Addresses and streams are the vendor's own, as integers."""

    place: Place

    def __hash__(self) -> int:
        """Devices are told apart by identity."""
        return id(self) >> 4

    def allocate(self, nbytes: int) -> int:
        """Memory for use on any stream, aligned to at least 16 bytes."""

    def free(self, address: int) -> None:
        """Give back what `allocate` gave, once the work that uses it has finished."""

    def upload(self, address: int, host_address: int, nbytes: int, stream: int) -> None:
        """Copy from the host, in stream order. The host's bytes are free again on return."""

    def upload_rows(
        self, address: int, pitch: int, host_address: int, width: int, rows: int
    ) -> None:
        """Upload packed rows of `width` bytes to places `pitch` apart, on the default stream."""

    def download(self, host_address: int, address: int, nbytes: int, stream: int) -> None:
        """Copy to the host, in stream order. The bytes are there on return."""

    def wait(self, stream: int, other: int) -> None:
        """Make later work on `stream` wait for what `other` holds now, without blocking."""


class Buffer:
    """An allocation that is freed when the last reference to it goes."""

    def __init__(self, memory: Memory, nbytes: int) -> None:
        self.nbytes = nbytes
        self.address = memory.allocate(nbytes) if nbytes else 0
        if nbytes:
            # At exit the driver may be gone already, and it frees everything anyway.
            weakref.finalize(self, memory.free, self.address).atexit = False
