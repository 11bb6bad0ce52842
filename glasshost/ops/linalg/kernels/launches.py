"""The launches of a graph's kernels, and the scratch between them."""

import warnings
from collections.abc import Sequence

from glasshost.arrays import Layout
from glasshost.core.frame import Declined, Frame, Launcher
from glasshost.core.kernel import Kernels, Launch, Value
from glasshost.core.matrices import Matrices
from glasshost.kit import arguments
from glasshost.kit.sizes import ceil_div
from glasshost.kit.source import Dialect
from glasshost.kit.structs import Fields, Struct
from glasshost.ops.linalg.graph import matrix_shape
from glasshost.ops.linalg.kernels.program import Program
from glasshost.ops.linalg.kernels.splitting import Given, Part, Scratch
from glasshost.ops.linalg.problem import SmallProblems
from glasshost.records import record

# The sine's reduction of a large argument keeps a few words there, and a few spills cost little.
_MOST_LOCAL_BYTES = 128


@record
class WatchedLaunch(Launch):
    """Only the compiler knows whether generated code really fits in registers."""

    has_wider_tier: bool = True

    def prepare(self, device: Kernels, frame: Frame) -> Launcher:
        if (nbytes := device.local_bytes(self.kernel)) > _MOST_LOCAL_BYTES:
            spill = f"spills {nbytes} bytes of each thread's registers"
            if self.has_wider_tier:
                raise Declined(spill)
            message = f"the kernel for {frame.problem} {spill}, so it will be slow"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        return super().prepare(device, frame)


def launches(
    dialect: Dialect, p: SmallProblems, kernels: Sequence[tuple[Part, Program]], is_widest: bool
) -> tuple[tuple[Launch, ...], dict[str, int]]:
    """With the bytes of each scratch buffer, which a later value takes over once it is dead."""
    given, steps = (*p.argument_names, *p.index_layouts, *p.outputs), []
    last_uses = {x: part for part, _ in kernels for x in part.buffers if isinstance(x, Scratch)}
    scratch, free = dict[str, int](), list[str]()
    held: dict[Scratch, Matrices] = {}
    for part, program in kernels:
        for x in (x for x in part.buffers if isinstance(x, Scratch) and x not in held):
            layout = Layout.contiguous((*p.merged[0], *matrix_shape(x.shape)), p.dtype)
            name = free.pop() if free else f"scratch {len(scratch)}"
            scratch[name] = max(scratch.get(name, 0), layout.nbytes)
            held[x] = Matrices.of(name, layout, len(p.merged[0]))
        names = [given[x.place] if isinstance(x, Given) else held[x].name for x in part.buffers]
        matrices = p.merged[1] | {x.name: x for x in held.values()}
        launch = _launch(dialect, p, program, [matrices.get(x, x) for x in names])
        steps.append(WatchedLaunch(**vars(launch), has_wider_tier=not is_widest))
        free += (held.pop(x).name for x in list(held) if last_uses[x] is part)
    return tuple(steps), scratch


def _launch(
    dialect: Dialect,
    p: SmallProblems,
    program: Program,
    operands: Sequence[Matrices | str],
) -> Launch:
    """A number is given by its name."""
    batch, rank = p.merged[0], max(len(p.merged[0]), 1)
    used = {
        field: x for field, i in program.fields.items() if isinstance(x := operands[i], Matrices)
    }
    results = [x.name for field, x in used.items() if field.startswith("out")]
    pointers = {
        field: (arguments.writes if x.name in results else arguments.reads)(x.name)
        for field, x in used.items()
    }
    numbers = {
        f"number{i}": Value(x, p.dtype) for i, x in enumerate(operands) if isinstance(x, str)
    }
    strides = {field: arguments.strides(x, rank) for field, x in used.items()}
    indices, gathers = _gathers(p, program, rank)
    params = {**numbers, "batch": arguments.batch(p.count, batch, rank), **strides, **gathers}
    return dialect.launch(
        f"{__package__}:small_problems",
        {**program.config, "kRank": rank},
        Struct("Arrays", {**indices, **pointers}),
        Struct("Params", params),
        blocks=ceil_div(p.count, program.arrangement.problems),
        threads=program.arrangement.threads,
        shared_memory=program.shared_bytes,
        outputs=tuple(results),
    )


def _gathers(p: SmallProblems, program: Program, rank: int) -> tuple[Fields, Fields]:
    """What gathered arguments add to `Arrays`, and to `Params`."""
    pools, indices, params = [*p.pools.values()], {}, {}
    for i in program.gathers:
        index = p.merged[1][pools[i].index_name]
        fields: Fields = {
            **arguments.int64s(words=index.itemsize // 4),
            "indices": arguments.strides(index, rank),
            **arguments.int64s(count=pools[i].size, stride=pools[i].stride),
        }
        indices[f"index{i}"] = arguments.reads(index.name)
        params[f"gather{i}"] = Struct(f"Gather<{rank}>", fields, header="gather.h")
    if checked := {f"kBadIndex{i}": pools[i].index_name for i in program.checks.values()}:
        params["error"] = arguments.errors(p.op, **checked)
    return indices, params
