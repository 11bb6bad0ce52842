"""Compiled code on disk. Whatever is wrong with the cache costs a warning and a rebuild."""

import hashlib
import os
import re
import stat
import tempfile
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from glasshost.core.environment import variable
from glasshost.errors import OpError

_CHECKSUM_BYTES = hashlib.sha256().digest_size
_DEFAULT_LIMIT_MIB = 2048
# Nothing else in the folder is ours to delete.
_OUR_NAMES = re.compile(r"[0-9a-f]{64}|\.draft-.+")


class Entry(NamedTuple):
    last_used: float
    nbytes: int
    path: str


def cache_folder() -> Path:
    if folder := variable("GLASSHOST_CACHE"):
        return _named_folder(folder, variable("HOME"))
    return _usual_folder(variable("XDG_CACHE_HOME"), variable("HOME"))


# Dispatch asks at each new size, and making a path takes tens of microseconds.
@lru_cache(maxsize=1)
def _named_folder(text: str, home: str | None) -> Path:
    return Path(text).expanduser()


@lru_cache(maxsize=1)
def _usual_folder(*variables: str | None) -> Path:
    import platformdirs

    return platformdirs.user_cache_path("glasshost")


def kernel_folder() -> Path:
    return cache_folder() / "kernels"


def limit_bytes() -> int:
    text = variable("GLASSHOST_CACHE_MIB") or str(_DEFAULT_LIMIT_MIB)
    if not re.fullmatch("[0-9]{1,12}", text):
        raise OpError(f"GLASSHOST_CACHE_MIB: expected a whole number; got {text!r}")
    return int(text) << 20


def entries() -> list[Entry]:
    found = []
    with suppress(OSError), os.scandir(kernel_folder()) as listing:
        for item in (x for x in listing if _OUR_NAMES.fullmatch(x.name)):
            with suppress(OSError):  # Another process may have just deleted it.
                found.append(Entry(item.stat().st_mtime, item.stat().st_size, item.path))
    return found


def shrink_to(nbytes: int) -> None:
    """Those that were used longest ago go first."""
    for entry in sorted(entries(), reverse=True):
        nbytes -= max(entry.nbytes, 1)
        if nbytes < 0:
            with suppress(OSError):
                os.unlink(entry.path)


def cached(inputs: Iterable[str], build: Callable[[], bytes]) -> bytes:
    """What `build` returns, or returned before for the same `inputs`.

    `inputs` must hold all that the result depends on: source, includes, flags and compiler.
    """
    key = hashlib.sha256(repr(tuple(inputs)).encode()).hexdigest()
    path, limit = kernel_folder() / key, limit_bytes()
    if not _is_private(path.parent):
        _warn(f"other users can write to {path.parent}, so it is not used")
        return build()
    try:
        entry = path.read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        pass
    except OSError as error:
        _warn(f"cannot read {path} ({error.strerror}); compiling again")
    else:
        checksum, payload = entry[:_CHECKSUM_BYTES], entry[_CHECKSUM_BYTES:]
        if checksum == _checksum(key, payload):
            with suppress(OSError):
                os.utime(path)
            return payload
        _warn(f"{path} is damaged; compiling again")

    payload = build()
    if _CHECKSUM_BYTES + len(payload) > limit:  # It would only push all the others out.
        return payload
    try:
        _publish(path, _checksum(key, payload) + payload)
    except OSError as error:
        _warn(f"cannot write to {path.parent} ({error.strerror}); set GLASSHOST_CACHE to move it")
    shrink_to(limit)
    return payload


def _is_private(folder: Path) -> bool:
    """The entries are code that we run, and a checksum does not say who wrote them."""
    try:
        status = folder.stat()
    except OSError:
        return True
    if os.name != "posix" or not stat.S_ISDIR(status.st_mode):
        return True
    return status.st_uid in (0, os.geteuid()) and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _checksum(key: str, payload: bytes) -> bytes:
    # With the key, so that a sound entry under another's name is caught too.
    return hashlib.sha256(key.encode() + payload).digest()


def _publish(path: Path, entry: bytes) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=".draft-")
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(entry)
        os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)


def _warn(message: str) -> None:
    warnings.warn(f"glasshost's compile cache: {message}", RuntimeWarning, stacklevel=3)
