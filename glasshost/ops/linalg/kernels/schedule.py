"""What is done to a team's code before it is written out, and what the code needs of a device."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from itertools import accumulate
from typing import TypeVar

from glasshost.ops.linalg.kernels.code import BOOL, INT, REAL, Code, Instruction, Memory

T = TypeVar("T")
# A core's four schedulers share one path to shared memory, which a vector holds for two cycles.
_ACCESS_COST = 8
# No load may be delayed past these.
_BOUNDARIES = ("barrier", "loop", "end", "if", "end_if")
_STRUCTURE = (*_BOUNDARIES, "break_unless", "comment")


def scheduled(code: Code, results: Collection[Memory]) -> list[Instruction]:
    """Without dead code or idle barriers, and with each load as late as it can be."""
    live, ordered = _live(code, results), list[Instruction]()
    # Each load that is still to be placed, with the elements that are taken from it.
    waiting: dict[Instruction, list[Instruction]] = {}
    has_used_memory = False

    def place(loads: Collection[Instruction]) -> None:
        for load in loads:
            ordered.extend([load, *waiting.pop(load)] if load in waiting else [])

    for x in filter(live.__contains__, code.instructions):
        if x.op == "load":
            waiting[x], has_used_memory = [], True
        elif x.op == "element" and x.operands[0] in waiting:
            waiting[x.operands[0]].append(x)
        elif x.op != "barrier" or has_used_memory:
            place([y.operands[0] for y in _inputs(x) if y.op == "element"])
            if x.op in _BOUNDARIES:
                place(list(waiting))
            elif x.op == "store":
                place([y for y in waiting if y.detail.memory is x.detail.memory])
            has_used_memory = x.op != "barrier" and (has_used_memory or x.op in ("store", "end"))
            ordered.append(x)
    return ordered


def registers_needed(instructions: list[Instruction], real_words: int) -> int:
    """The most 32-bit values that are live at once. A compiler adds some for addresses."""
    spans = _spans(
        instructions, {x: [*_inputs(x), x, *[x.detail] * (x.op == "assign")] for x in instructions}
    )
    changes = [0] * (len(instructions) + 1)
    # Each variable's last assignment or reading. It holds nothing from a reading to an assignment.
    touched: dict[Instruction, int] = {}

    def hold(x: Instruction, first: int, last: int, sign: int = 1) -> None:
        # A choice between constants is made where it is used.
        if x.op != "select" or any(y.type != BOOL for y in _inputs(x)):
            words = sign * {REAL: real_words, INT: 1}.get(x.type or "", 0)
            changes[first] += words
            changes[last] -= words

    for place, x in enumerate(instructions):
        hold(x, spans[x][0], spans[x][1])
        if x.op == "assign":
            hold(x.detail, touched[x.detail], place, sign=-1)
        if variable := {"variable": [x], "read": x.operands, "assign": [x.detail]}.get(x.op):
            touched[variable[0]] = place
    return max(accumulate(changes))


def instructions_run(instructions: list[Instruction]) -> int:
    """In issue slots, if every loop takes all its turns and no rare branch is taken.

    What only names a value is free.
    """
    total, turns = 0, [1]
    for x in instructions:
        if x.op == "loop":
            turns.append(turns[-1] * x.detail)
        elif x.op == "if":
            turns.append(0 if x.detail else turns[-1])
        elif x.op in ("end", "end_if"):
            turns.pop()
        elif x.op not in ("element", "name", "negative", "comment", "read", "assign", "variable"):
            total += turns[-1] * (_ACCESS_COST if x.op in ("load", "store") else 1)
    return total


def sums_across_barriers(instructions: list[Instruction]) -> dict[Instruction, list[Instruction]]:
    """For each barrier: the fused multiply-adds since the last one that are used only after it.

    A compiler may delay those, but not the loads that feed them, and so run out of registers.
    """
    found, unused = {}, dict[Instruction, None]()
    for x in instructions:
        for y in _inputs(x):
            unused.pop(y, None)
        if x.op == "call" and x.detail == "fma":
            unused[x] = None
        elif x.op in _BOUNDARIES:
            found[x], unused = list(unused), {}
    return found


def lifetimes(instructions: list[Instruction]) -> dict[Memory, tuple[int, int]]:
    """For each memory: how many barriers come before its first use, and before its last."""
    barriers = list(accumulate(x.op == "barrier" for x in instructions))
    uses = {x: [x.detail.memory] for x in instructions if x.op in ("load", "store")}
    spans = _spans(instructions, uses, covers_loops=True)
    return {x: (barriers[first], barriers[last]) for x, (first, last) in spans.items()}


def allocate(
    sizes: Mapping[Memory, int], lives: Mapping[Memory, tuple[float, float]]
) -> tuple[dict[Memory, int], int]:
    """Offsets, and the bytes in all. Two memories overlap only if a barrier lies between them."""
    offsets: dict[Memory, int] = {}
    for memory in sorted(sizes, key=lambda x: -sizes[x]):
        (first, last), offset = lives[memory], 0
        rivals = (x for x in offsets if lives[x][0] <= last and first <= lives[x][1])
        for other in sorted(rivals, key=offsets.__getitem__):
            if offsets[other] < offset + sizes[memory]:
                offset = max(offset, offsets[other] + sizes[other])
        offsets[memory] = offset
    return offsets, max((offsets[x] + sizes[x] for x in sizes), default=0)


def _inputs(x: Instruction) -> Iterator[Instruction]:
    return (y for y in x.operands if isinstance(y, Instruction) and y.op != "constant")


def _live(code: Code, results: Collection[Memory]) -> set[Instruction]:
    # The stores to each memory and the assignments to each variable, which count if it is read.
    writes: dict[object, list[Instruction]] = defaultdict(list)
    for x in code.instructions:
        if x.op in ("store", "assign"):
            writes[x.detail.memory if x.op == "store" else x.detail].append(x)
    pending = [x for x in code.instructions if x.op in _STRUCTURE]
    pending += (x for memory in results for x in writes.pop(memory, ()))
    live = set()
    while pending:
        if (x := pending.pop()) not in live:
            live.add(x)
            pending += (*_inputs(x), *writes.pop(x.detail.memory if x.op == "load" else x, ()))
    return live


def _spans(
    instructions: list[Instruction], uses: Mapping[Instruction, list[T]], covers_loops: bool = False
) -> dict[T, list[int]]:
    """The first and the last place at which each thing is needed.

    What a loop uses and did not make is needed until it ends. With `covers_loops`, all that it uses
    is needed throughout.
    """
    spans: dict[T, list[int]] = {}
    starts = []
    for place, x in enumerate(instructions):
        for used in uses.get(x, ()):
            spans.setdefault(used, [place, place])[1] = place
        if x.op == "loop":
            starts.append(place)
        elif x.op == "end":
            start = starts.pop()
            for span in spans.values():
                if span[1] > start and (covers_loops or span[0] < start):
                    span[:] = min(span[0], start), place
    return spans
