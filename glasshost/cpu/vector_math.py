"""glibc's libmvec, which has `exp`, `sin` and the like for whole vectors on x86."""

import ctypes
import platform
import re
from functools import cache

_INTRINSIC = re.compile(r"llvm\.(\w+)\.v(\d+)f(32|64)\b")
# Each with its number of arguments. glibc has had them all since 2.35.
_FUNCTIONS = {"pow": 2, "atan2": 2} | dict.fromkeys(
    ("exp", "log", "sin", "cos", "tan", "asin", "acos", "tanh"), 1
)
# The letter that the vector ABI gives to the instruction set, by the bits of a vector.
_INSTRUCTION_SETS = {256: "d", 512: "e"}


@cache
def _library() -> ctypes.CDLL | None:
    if platform.machine() != "x86_64":
        return None
    try:
        # Compiled code finds its symbols among the global ones.
        library = ctypes.CDLL("libmvec.so.1", ctypes.RTLD_GLOBAL)
    except OSError:
        return None
    return library if hasattr(library, "_ZGVdN8v_tanhf") else None


def is_available() -> bool:
    return _library() is not None


def with_vector_calls(module: str, widest_bits: int) -> str:
    """LLVM IR with libmvec's functions for the intrinsics, which take a call for each lane."""

    def replacement(match: re.Match[str]) -> str:
        name, lanes, bits = match[1], int(match[2]), int(match[3])
        letter = _INSTRUCTION_SETS.get(lanes * bits)
        if name not in _FUNCTIONS or not letter or lanes * bits > widest_bits:
            return match[0]
        return f"_ZGV{letter}N{lanes}{'v' * _FUNCTIONS[name]}_{name}{'f' * (bits == 32)}"

    return _INTRINSIC.sub(replacement, module)
