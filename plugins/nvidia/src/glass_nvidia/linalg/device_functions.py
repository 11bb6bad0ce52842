"""One problem of a linear algebra op or a fused function, as a device function."""

import hashlib
from collections.abc import Iterator
from dataclasses import replace
from importlib.resources import files
from string import Template

import numpy as np

import glasshost as gh
from glass_nvidia.scopes import SCOPES, DeviceFunction, one_of
from glass_nvidia.specs import explained, specs_of
from glasshost.kit.source import TYPES
from glasshost.ops.fuse.op import FusedProblem
from glasshost.ops.linalg.kernels.code import Memory
from glasshost.ops.linalg.kernels.lowering import Destination
from glasshost.ops.linalg.kernels.program import Arrangement, TeamCode
from glasshost.ops.linalg.kernels.rendering import rendered
from glasshost.ops.linalg.kernels.schedule import allocate
from glasshost.ops.linalg.kernels.tiers import BLOCK_LANES
from glasshost.ops.linalg.problem import SmallProblems
from glasshost.plugin import Numerics, Op

_LANES = {"thread": 1, "warp": 32, "block": BLOCK_LANES}
_REGISTERS = 255
_HEADERS = "include/elementary.h", "linalg/include/device_team.h"


def device_function(op: Op, scope: str, body: str | None, arch: str | None) -> DeviceFunction:
    scope = one_of("scope", scope, SCOPES)
    bodies = SCOPES if scope == "block" else (scope,)
    forced = None if body is None else one_of("body", body, bodies)
    p = op.problem(specs_of(op), Numerics())
    assert isinstance(p, SmallProblems)
    p = with_own_arguments(p)
    if p.pools:
        advice = "make it without gh.Take, and pass it the address of the entry"
        raise gh.UnsupportedError(f"no device function for {p}: {advice}")
    if p.batch or p.is_empty:
        raise gh.UnsupportedError(f"no device function for {p}: takes one problem, with no batch")
    tier = explained(op, arch or "sm_90", None).details.get("tier")

    body = forced or ("warp" if scope == "block" and tier != "block" else scope)
    reason = "forced" if forced else f"the fewest whole warps that hold it at {scope} scope"
    code = _code(p, body)
    sizes = {x: slot * np.dtype(x.dtype).itemsize for x, slot in code.temporaries.items()}
    offsets, scratch_bytes = allocate(sizes, code.lifetimes)
    parameters = [*_parameters(p), "void* scratch" + " = nullptr" * (not scratch_bytes)]
    fields = {
        "parameters": ", ".join(parameters),
        "scope": scope,
        "lanes": _LANES[body],
        "type": TYPES[p.dtype],
        "statements": "".join(f"    {x}\n" for x in _statements(code, offsets, body)),
    }
    name = f"glass_{p.op}_{hashlib.sha256(repr(fields).encode()).hexdigest()[:10]}"
    function = Template(_read("linalg/device_team.cu.in")).substitute(fields, name=name)
    lines = [f"{p} at {scope} scope", f"  takes    {', '.join(_names(p))}, scratch"]
    if scope == "block":
        lines.append(f"  body     {body}: {reason}")
    return DeviceFunction(
        name=name,
        source="\n".join([*map(_read, _HEADERS), function]),
        scope=scope,
        body=body,
        threads=_LANES[body],
        scratch_bytes=scratch_bytes,
        options=("--std=c++17",),
        explanation="\n".join([*lines, f"  needs    {code.registers} registers or more"]),
    )


def with_own_arguments(p: SmallProblems) -> SmallProblems:
    """There is no host to work out what depends on a fused function's numbers alone."""
    return replace(p, is_hoisted=False) if isinstance(p, FusedProblem) else p


def _code(p: SmallProblems, body: str) -> TeamCode:
    """It cannot be split as a kernel can, so only the widest team may spill."""
    places, lanes = [*_places(p)], _LANES[body]
    code = TeamCode(p.graph, p.dtype, places, Arrangement(lanes, lanes, _LANES["warp"]))
    if code.registers > _REGISTERS and lanes > 1:
        in_memory = Arrangement(lanes, lanes, _LANES["warp"], keeps_registers=False)
        code = TeamCode(p.graph, p.dtype, places, in_memory)
    if code.registers > _REGISTERS and body != "block":
        raise gh.UnsupportedError(
            f"no device function for {p}: a {body} would need {code.registers} registers or more, "
            f"of {_REGISTERS}; give it to a {SCOPES[SCOPES.index(body) + 1]}"
        )
    return code


def _names(p: SmallProblems) -> tuple[str, ...]:
    return (*p.argument_names, *p.outputs)


def _identifiers(p: SmallProblems) -> list[str]:
    """The user's own names stay out of the source."""
    inputs = (f"{'number' if x.is_number else 'in'}{i}" for i, x in enumerate(p.graph.arguments))
    return [*inputs, *(f"out{i}" for i in range(len(p.outputs)))]


def _places(p: SmallProblems) -> Iterator[Destination | None]:
    for name, identifier in zip(_names(p), _identifiers(p), strict=True):
        if (x := p.merged[1].get(name)) and x.rows * x.columns:
            strides = f"{x.row_stride}LL", f"{x.column_stride}LL"
            yield Destination(Memory(identifier, x.rows, 0, 1, x.dtype, strides), False)
        else:
            yield None


def _parameters(p: SmallProblems) -> Iterator[str]:
    for name, identifier in zip(_names(p), _identifiers(p), strict=True):
        if x := p.layouts.get(name):
            yield f"{'const ' * (name not in p.outputs)}{TYPES[x.dtype]}* {identifier}"
        else:
            yield f"{TYPES[p.dtype]} {identifier}"


def _statements(code: TeamCode, offsets: dict[Memory, int], body: str) -> Iterator[str]:
    for memory, offset in offsets.items():
        element = TYPES[memory.dtype]
        yield f"{element}* {memory.name} = part_of<{element}>(scratch, {offset});"
    barrier = {"thread": "", "warp": "__syncwarp();", "block": "__syncthreads();"}[body]
    yield from rendered(code.instructions, barrier, not_unrolled='_Pragma("unroll 1")')


def _read(path: str) -> str:
    return files("glass_nvidia").joinpath(path).read_text(encoding="utf-8")
