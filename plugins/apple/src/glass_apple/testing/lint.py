"""Metal's rules that clang on the host cannot see. It reads source as clang-format lays it out."""

import re
from collections.abc import Iterator

from glass_apple.architectures import THREADGROUP_BYTES
from glass_apple.testing.signature import MOST_THREADS, Signature

_BUFFERS = 31
_ATTRIBUTES = {
    "buffer",
    "kernel",
    "max_total_threads_per_threadgroup",
    "simdgroup_index_in_threadgroup",
    "thread_index_in_simdgroup",
    "threadgroup_position_in_grid",
}
_FORBIDDEN = {
    r"\bdouble\b|\blong long\b": "Metal has no such type",
    r"\b(?:virtual|goto|throw|new|delete|dynamic_cast|std::)\b": "Metal lacks this part of C++",
    r"\b(?<!enum )(?:struct|class) \w+(?:<.*>)? : \w": "Metal has no derived classes",
    r"\[[&=]?\] ?\(": "lambdas need Metal 3.2",
    r"\b(?:kernel|vertex|fragment)\b(?!\]\])": "Metal reserves this word",
    r"\bstatic (?:const|constexpr)\b|^constexpr .*=": "a static constant must be CONST",
    r"threadgroup_barrier\((?![^)]*mem_threadgroup)": "it must order threadgroup memory",
}
_SPACE = re.compile(r"\b(?:GLOBAL|SHARED|THREAD|device|constant|threadgroup|thread)\b")
# `T* x`, `T& x`, `T*>` and `T (&x)[N]`. An operator has a space before it, or nothing.
_DECLARATOR = re.compile(r"[\w>][*&](?=[ >,)])|\w \(&\w+\)\[")
_FUNCTION = re.compile(r"^ +(?:explicit )?FUNC\b[^(]*\(", re.MULTILINE)


def complaints(source: str) -> list[str]:
    code = re.sub(r'//.*|/\*.*?\*/|"[^"\n]*"', "", source)
    found = [
        *_in_signature(Signature.of(source)),
        *(f"[[{x}]]: unknown attribute" for x in set(re.findall(r"\[\[(\w+)", code)) - _ATTRIBUTES),
    ]
    places = [*_forbidden(code), *_without_space(code), *_without_thread(code)]
    return found + [f"{_line_at(code, place)}: {why}" for place, why in places]


def _in_signature(signature: Signature) -> Iterator[str]:
    indices = [x.buffer for x in signature.parameters if x.buffer is not None]
    if indices != list(range(min(len(indices), _BUFFERS))):
        yield f"buffer indices {indices}: MLX binds 0, 1, 2 and so on, and Metal has {_BUFFERS}"
    if (nbytes := signature.threadgroup_bytes) > THREADGROUP_BYTES:
        yield f"{nbytes} bytes of threadgroup memory: there are {THREADGROUP_BYTES}"
    if signature.max_threads > MOST_THREADS:
        yield f"{signature.max_threads} threads: a threadgroup has at most {MOST_THREADS}"


def _forbidden(code: str) -> Iterator[tuple[int, str]]:
    for pattern, why in _FORBIDDEN.items():
        yield from ((x.start(), why) for x in re.finditer(pattern, code, re.MULTILINE))


def _without_space(code: str) -> Iterator[tuple[int, str]]:
    for declarator in _DECLARATOR.finditer(code):
        end = declarator.start() + 1
        if not _SPACE.search(code, _start_of_type(code, end), end):
            yield end, "a pointer or reference needs an address space"


def _start_of_type(code: str, end: int) -> int:
    depth = 0
    for place in range(end - 1, -1, -1):
        depth += {">": 1, "<": -1}.get(code[place], 0)
        if depth < 0 or (depth == 0 and code[place] in "(,;{}"):
            return place
    return 0


def _without_thread(code: str) -> Iterator[tuple[int, str]]:
    """From Metal 4.1, `this` is a generic pointer unless the function says `thread`."""
    macros = re.sub(r"^#define (?:.*\\\n)*.*", lambda x: " " * len(x[0]), code, flags=re.MULTILINE)
    for function in _FUNCTION.finditer(macros):
        place, depth = function.end(), 1
        while depth:
            depth += {"(": 1, ")": -1}.get(code[place], 0)
            place += 1
        if not re.match(r"\s*(?:const\s+)?THREAD\b", code[place:]):
            yield function.end(), "a member function needs THREAD after its parameters"


def _line_at(code: str, place: int) -> str:
    return code[code.rfind("\n", 0, place) + 1 :].partition("\n")[0].strip()
