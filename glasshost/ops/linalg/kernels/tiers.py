"""How each tier arranges a graph's kernels: the lanes for a problem, and what goes where."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from glasshost.arrays.dtypes import ITEMSIZE
from glasshost.core.frame import Declined
from glasshost.core.target import Target
from glasshost.kit.sizes import VECTOR_BYTES, ceil_div, next_power_of_two
from glasshost.ops.linalg.graph import Graph, matrix_shape
from glasshost.ops.linalg.kernels.forms import Form, array_count, staged_bytes, traffic
from glasshost.ops.linalg.kernels.program import Arrangement, Program
from glasshost.ops.linalg.kernels.schedule import instructions_run
from glasshost.ops.linalg.kernels.splitting import Given, Part, Splitter

BLOCK_LANES = 64
# A compiler's time grows faster than a kernel's length, so a longer graph becomes several.
# Those of a Python loop are mostly the same, and are compiled once.
_MOST_WORK = 5000
# Metal binds 31 buffers, of which one has the parameters.
_MOST_ARRAYS = 30
# A share of a thread's registers. Our count is a lower bound, so it leaves the compiler room.
_USABLE = 0.88
# Fitted on an H200. A kernel of which only so many blocks fit on a core takes twice as long as its
# instructions do, for want of warps that compute while others wait; and one with fewer never wins.
_BLOCKS_AT_HALF_SPEED, _FEWEST_BLOCKS = 14, 11
# A block that moves less is held back by the rate at which blocks start.
_BLOCK_BYTES = 16 << 10
_MOST_THREADS = 128
# A loop's parts come one after another.
_generated = lru_cache(maxsize=16)(Program)


class Request(NamedTuple):
    """All that the kernels depend on."""

    tier: str
    graph: Graph
    dtype: str
    # Of each argument, then each result. None where there is no array, or an empty one.
    forms: tuple[Form | None, ...]
    target: Target
    registers_per_thread: int
    # A selector's: the threads of a block for the tier "thread", or the lanes for "lanes".
    size: int | None = None


@lru_cache(maxsize=256)
def kernels_for(request: Request) -> tuple[tuple[Part, Program], ...] | str:
    """Or why the tier cannot take the graph."""
    lanes = (
        1 if request.tier == "thread" else _lane_counts(request, request.graph, request.forms)[0]
    )
    splitter = Splitter(request.graph, lanes, _MOST_WORK)
    try:
        return tuple(splitter.parts(lambda part, is_whole: _program(request, part, is_whole)))
    except Declined as declined:
        return str(declined)


@lru_cache(maxsize=256)
def details_of(
    request: Request, kernels: tuple[tuple[Part, Program], ...], argument_count: int
) -> Mapping[str, object]:
    """What a recipe says of a request's kernels."""
    moved = [forms_of(request, x)[i] for x, y in kernels for i in y.fields.values()]
    moved += (request.forms[argument_count + i] for _, x in kernels for i in x.gathers)
    return {
        "tier": request.tier,
        "kernels": len(kernels),
        "registers": max(x.registers for _, x in kernels),
        "bytes_per_problem": traffic(moved),
    }


def forms_of(request: Request, part: Part) -> list[Form | None]:
    def of_scratch(shape: tuple[int, ...]) -> Form:
        return Form(request.dtype, *matrix_shape(shape), False, False, True, VECTOR_BYTES, False)

    return [
        request.forms[x.place] if isinstance(x, Given) else of_scratch(x.shape)
        for x in part.buffers
    ]


def _program(request: Request, part: Part, must_be_whole: bool) -> Program | None:
    """None if the part should be cut."""
    forms, usable = forms_of(request, part), _USABLE * request.registers_per_thread
    if array_count(forms) > _MOST_ARRAYS and not must_be_whole:
        return None
    if request.tier == "thread":
        return _for_a_thread(request, part.graph, forms)

    def cost(program: Program) -> tuple[float, float]:
        crowding = program.shared_bytes / request.target.shared_memory * _BLOCKS_AT_HALF_SPEED
        time = instructions_run(program.instructions) * program.arrangement.lanes * (1 + crowding)
        return max(program.registers, usable), time

    best: Program | None = None
    for arrangement in _arrangements(request, part.graph, forms):
        # Reading the caller's memory piecemeal is slow, and is only for want of shared memory.
        if best and not arrangement.is_staged:
            break
        if best and best.registers <= usable and not arrangement.keeps_registers:
            break
        program = _generated(part.graph, request.dtype, (*forms,), arrangement)
        if program.shared_bytes > request.target.shared_memory:
            continue
        if not best or cost(program) < cost(best):
            best = program
        elif best.registers <= usable:
            break
    if best and (best.registers <= usable or (must_be_whole and request.tier == "block")):
        return best
    if must_be_whole:
        raise Declined(_too_much(request, best.registers if best else None))
    return None


def _for_a_thread(request: Request, graph: Graph, forms: Sequence[Form | None]) -> Program:
    target, words = request.target, ITEMSIZE[request.dtype] // 4
    # A triangle's zeros take no registers. This spares the making of code that cannot fit.
    largest = max(map(math.prod, graph.shapes), default=0)
    if (least := largest * words // 2) > request.registers_per_thread:
        raise Declined(_too_much(request, least))
    wanted = next_power_of_two(_BLOCK_BYTES // max(traffic(forms), 1) // 2 + 1)
    threads = request.size or min(max(wanted, target.warp_size), _MOST_THREADS)
    program = _generated(graph, request.dtype, (*forms,), Arrangement(1, threads, target.warp_size))
    if program.registers > _USABLE * request.registers_per_thread:
        raise Declined(_too_much(request, program.registers))
    if program.shared_bytes > target.shared_memory:
        raise Declined(_too_much(request, None))
    return program


def _lane_counts(request: Request, graph: Graph, forms: Sequence[Form | None]) -> list[int]:
    """The fewest first. More share each load among fewer problems, but hold less each."""
    if request.tier == "block" or request.size:
        return [request.size or BLOCK_LANES]
    warp_size = request.target.warp_size
    side = max(max(x.shape) for node in graph.nodes for x in node.operands) if graph.nodes else 1
    room = max(request.target.shared_memory // _FEWEST_BLOCKS, _BLOCK_BYTES // 2)
    crowd = warp_size * staged_bytes(forms, len(graph.arguments), 2) // room
    fewest = min(next_power_of_two(max(ceil_div(side, 5), crowd + 1, 2)), warp_size)
    counts = [fewest << i for i in range((warp_size // fewest).bit_length())]
    return [x for x in counts if x == fewest or x < 2 * side]


def _arrangements(
    request: Request, graph: Graph, forms: Sequence[Form | None]
) -> Iterator[Arrangement]:
    counts, warp_size = _lane_counts(request, graph, forms), request.target.warp_size
    widest = counts[-1] if request.size else max(counts[-1], warp_size)
    yield from (Arrangement(x, max(x, warp_size), warp_size) for x in counts)
    yield Arrangement(counts[-1], max(counts[-1], warp_size), warp_size, keeps_registers=False)
    for keeps_registers in (True, False):
        yield Arrangement(widest, max(widest, warp_size), warp_size, keeps_registers, False)


def _too_much(request: Request, registers: int | None) -> str:
    if registers:
        return f"would need {registers} registers or more, of {request.registers_per_thread}"
    return f"needs more than this device's {request.target.shared_memory} bytes of shared memory"
