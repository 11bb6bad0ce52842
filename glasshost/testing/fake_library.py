"""A vendor's shared library, written in Python, for the vendor's real bindings to load."""

import ctypes
import os
import threading
import traceback
from collections.abc import Callable
from contextlib import nullcontext
from typing import Annotated, Any, ClassVar, get_type_hints

from glasshost.testing.native_build import load_library

# The C types of parameters. A pointer, a handle and a size_t are all `Word`.
Word = Annotated[int, ctypes.c_uint64, "unsigned long long"]
Int = Annotated[int, ctypes.c_int, "int"]
Unsigned = Annotated[int, ctypes.c_uint, "unsigned"]


class Refusal(Exception):
    """Makes the function return `status`. The reason is kept in `complaint`."""

    def __init__(self, status: int, reason: str) -> None:
        super().__init__(reason)
        self.status = status


def is_loaded(soname: str) -> bool:
    try:
        ctypes.CDLL(soname, os.RTLD_NOLOAD)
    except OSError:
        return False
    return True


def put(pointer: int, value: Any) -> None:
    """Store a ctypes value through a pointer."""
    ctypes.memmove(pointer, ctypes.addressof(value), ctypes.sizeof(value))


def put_word(pointer: int, value: int) -> None:
    put(pointer, ctypes.c_uint64(value))


class FakeLibrary:
    """Exports each method whose name starts with `prefix`. Returning None is status 0.

    It stays loaded for the life of the process, since bindings look their symbols up once.
    """

    prefix: ClassVar[str]
    # The status for an exception that is no `Refusal`, which is a fault of the fake's.
    internal_error: ClassVar[int]

    # False lets calls overlap, for a library whose calls are slow and share nothing.
    one_call_at_a_time: ClassVar[bool] = True

    def __init__(self, soname: str) -> None:
        self.complaint = ""
        self._lock = threading.RLock() if self.one_call_at_a_time else nullcontext()
        methods = {name: getattr(self, name) for name in dir(self) if name.startswith(self.prefix)}
        parameters = {name: _parameters(method) for name, method in methods.items()}
        source = "\n".join(_forwarder(name, types) for name, types in parameters.items())
        self.library = load_library({"main.cpp": source}, ["-nostdlib", f"-Wl,-soname,{soname}"])
        self._callbacks = []
        for name, method in methods.items():
            signature = ctypes.CFUNCTYPE(ctypes.c_long, *(ctype for ctype, _ in parameters[name]))
            self._callbacks.append(signature(self._guarded(method)))
            slot = ctypes.c_void_p.in_dll(self.library, f"python_{name}")
            slot.value = ctypes.cast(self._callbacks[-1], ctypes.c_void_p).value

    def complaint_address(self) -> int:
        """The latest complaint as a C string, which lasts until this is called again."""
        self._complaint_text = ctypes.create_string_buffer(self.complaint.encode())
        return ctypes.addressof(self._complaint_text)

    def _guarded(self, method: Callable[..., int | None]) -> Callable[..., int]:
        def callback(*arguments: int) -> int:
            with self._lock:
                try:
                    return method(*arguments) or 0
                except Refusal as refusal:
                    self.complaint = str(refusal)
                    return refusal.status
                except Exception:
                    self.complaint = traceback.format_exc()
                    return self.internal_error

        return callback


def _parameters(method: Callable[..., object]) -> list[tuple[Any, str]]:
    hints = get_type_hints(method, include_extras=True)
    return [hint.__metadata__ for name, hint in hints.items() if name != "return"]


def _forwarder(name: str, types: list[tuple[Any, str]]) -> str:
    declared = ", ".join(f"{c_type} p{i}" for i, (_, c_type) in enumerate(types))
    passed = ", ".join(f"p{i}" for i in range(len(types)))
    return (
        f'extern "C" {{ long (*python_{name})({declared});\n'
        f"long {name}({declared}) {{ return python_{name}({passed}); }} }}"
    )
