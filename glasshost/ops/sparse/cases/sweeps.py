"""Each rule for the sparse products, over what reaches their kernels' different paths.

Each type, order and epilogue costs a compile, so the cases share as many as they can.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from glasshost.dispatch import options
from glasshost.ops.gemm.activation import Clamp
from glasshost.ops.sparse.cases.operands import Make, gathered, grouped, masked, segmented
from glasshost.ops.sparse.op import SparseProduct
from glasshost.verify.layouts import (
    batch_innermost,
    every_other,
    misaligned,
    oddly_padded,
    reversed_axes,
    transposed,
)
from glasshost.verify.oracle import Mismatch, Values
from glasshost.verify.trial import Case, Trial, guarded

# N and K: whole vectors, but no whole number of tiles.
WIDTH, DEPTH = 72, 136
# Rows for each expert.
FEW = (0, 1, 3, 0, 0, 17, 2, 0)
_MANY = (129, 0, 1, 270, 64)

_Layout = Callable[[Values], Values]


class _Sweep(NamedTuple):
    title: str
    dtype: str
    build: Callable[[Make], SparseProduct]
    # By operand.
    layouts: Mapping[str, _Layout] = {}
    huge: bool = False

    def check(self, trial: Trial) -> None:
        for make, are_integers in ((trial.normal, False), (trial.integers, True)):
            op = self.build(partial(make, dtype=self.dtype))
            exact = are_integers and op.activation not in ("gelu", "gelu_tanh", "swish")
            if "out" in self.layouts:
                # This also leaves an aligned kernel to be wrongly reused.
                op.out = guarded(trial.check(op, exact=exact))
            arrays = op.arrays()
            laid_out = {name: layout(arrays[name]) for name, layout in self.layouts.items()}
            trial.check(op.replacing(laid_out), exact=exact)


def _scattered(count: int, pool: int) -> Values:
    """Indices that favour 0, never pick 1, and have some -1."""
    index = np.random.default_rng(count).choice([-1, *[0] * pool, *range(2, pool)], count)
    index[count // 2] = -1
    return index


def _masked_sweeps() -> Iterator[_Sweep]:
    def of(sides: tuple[int, int, int], size: int, names: str) -> Callable[[Make], SparseProduct]:
        masks: dict[str, tuple[int, ...]] = {f"mask_{name}": () for name in names.split()}
        return partial(masked, sides=sides, size=size, masks=masks)

    yield _Sweep("mask_a, blocks of 32", "bfloat16", of((100, WIDTH, DEPTH), 32, "a"))
    yield _Sweep("mask_b, blocks of 64", "float16", of((70, 136, 200), 64, "b"), {"b": transposed})
    yield _Sweep("mask_out, blocks of 128", "bfloat16", of((130, 264, 40), 128, "out"))
    yield _Sweep("mask_b, blocks of 32", "bfloat16", of((200, 392, 296), 32, "b"))
    yield _Sweep(
        "mask_out, blocks of 32", "float16", of((99, 136, 72), 32, "out"), {"out": transposed}
    )
    batch: dict[str, tuple[int, ...]] = {"mask_out": (2, 3)}
    spread = partial(masked, sides=(70, 77, 64), size=64, masks=batch, batches=((3,), ()))
    yield _Sweep("a batch that only mask_out has", "float32", spread)
    yield _Sweep("all masks, blocks of 32", "bfloat16", of((100, 104, 296), 32, "a b out"))
    yield _Sweep(
        "all masks, blocks of 64", "float32", of((131, 67, 133), 64, "a b out"), {"a": transposed}
    )
    yield _Sweep("whole blocks of 128", "bfloat16", of((256, 256, 384), 128, "a b out"))
    yield _Sweep(
        "batches that broadcast",
        "bfloat16",
        partial(
            masked,
            sides=(40, WIDTH, 72),
            size=32,
            masks={"mask_a": (3,), "mask_b": (2, 1), "mask_out": (2, 1, 1)},
            batches=((2, 1), (3,)),
        ),
    )
    yield _Sweep(
        "awkward layouts",
        "bfloat16",
        of((100, 104, 72), 32, "a b out"),
        {"a": every_other, "b": misaligned, "out": transposed}
        | {"mask_a": transposed, "mask_b": reversed_axes, "mask_out": every_other},
    )
    for size, dtype in ((32, "float16"), (64, "bfloat16"), (128, "float32")):
        build = of((650, 520, 2200), size, "a b out")
        yield _Sweep(f"long rows of blocks of {size}", dtype, build, huge=True)
    # Each order of the factors, with more steps along k than a warp has lanes.
    for names, layouts in (("b", "b"), ("b out", "a"), ("a out", ""), ("a", "a b")):
        title = f"many blocks of 32, {names.replace(' ', ' and ')} masked"
        build = of((1192, 1320, 2216), 32, names)
        yield _Sweep(title, "bfloat16", build, dict.fromkeys(layouts.split(), transposed), True)
    # More kept blocks than cores, and more blocks in a row than a warp has lanes.
    for names, layouts in (("out", "b"), ("a out", "a"), ("b out", "")):
        title = f"many blocks of 128, {names.replace(' ', ' and ')} masked"
        build = of((1104, 4400, 328), 128, names)
        yield _Sweep(title, "bfloat16", build, dict.fromkeys(layouts, transposed), huge=True)
    # An odd number of kept blocks in most rows, and more of those than the last round has room for.
    yield _Sweep(
        "tall, in blocks of 128", "bfloat16", of((19000, 640, 264), 128, "a out"), huge=True
    )
    batched = partial(
        masked,
        sides=(300, 648, 200),
        size=128,
        masks={"mask_a": (), "mask_out": (13,)},
        batches=((13,), ()),
    )
    yield _Sweep("a batch in blocks of 128", "float16", batched, huge=True)


def _gather_sweeps() -> Iterator[_Sweep]:
    def of(m: int, *operands: Any, n: int = WIDTH, k: int = DEPTH, **rest: Any) -> Any:
        return lambda make: gathered(make, (m, n, k), *operands, **rest)

    fused: dict[str, Any] = {"bias": True, "activation": "relu"}
    top_2 = _scattered(300, 5).reshape(150, 2)
    yield _Sweep("many rows on few experts", "bfloat16", of(1, (150, 1), (5,), None, top_2))
    yield _Sweep(
        "both indices, sorted",
        "float16",
        of(5, (2, 3), (2, 2), _scattered(7, 6)[:, None], _scattered(6, 4), **fused),
        {"b": transposed},
    )
    yield _Sweep(
        "more experts than entries", "bfloat16", of(1, (4,), (9,), [3, -1, 0, 3], [8, 2, -1, 0])
    )
    yield _Sweep(
        "tall matrices, int64",
        "bfloat16",
        of(70, (3,), (3,), [[2], [-1]], [0, -1, 2], index_dtype="int64", **fused),
    )
    yield _Sweep(
        "a_index alone",
        "float32",
        of(9, (2, 2), (2, 1), [3, -1, 0], None, n=35, k=37, bias=True, activation="gelu"),
        {"a": transposed},
    )
    picks = (_scattered(300, pool) for pool in (6, 7))
    yield _Sweep("4x4 transforms", "float32", of(4, (2, 3), (7,), *picks, n=4, k=4))
    yield _Sweep("transforms of points", "float32", of(4, (9,), (70,), _scattered(70, 9), n=1, k=4))
    affine = of(1, (70,), (9,), None, _scattered(70, 9), n=4, k=4, bias=True)
    yield _Sweep("affine transforms", "float32", affine)
    yield _Sweep(
        "small transposed results",
        "float32",
        of(6, (9,), (70,), _scattered(70, 9), n=4, k=3),
        {"out": transposed},
    )
    yield _Sweep(
        "small matrices, a_index alone",
        "bfloat16",
        of(3, (9,), (70,), _scattered(70, 9), n=5, k=7, index_dtype="int64", activation="gelu"),
        {"a": every_other, "b": batch_innermost},
    )
    yield _Sweep("no index", "bfloat16", of(3, (2, 1), (3,)))
    yield _Sweep(
        "awkward layouts",
        "bfloat16",
        of(2, (2, 3), (2, 2), *(_scattered(12, pool).reshape(3, 4) for pool in (6, 4)), **fused),
        {"a": reversed_axes, "b": batch_innermost, "bias": every_other}
        | {"a_index": transposed, "b_index": every_other, "out": oddly_padded},
    )
    yield _Sweep(
        "thousands of rows and experts",
        "bfloat16",
        of(1, (5000,), (1500,), None, _scattered(5000, 1500), n=24, k=40, **fused),
        huge=True,
    )


def _grouped_sweeps() -> Iterator[_Sweep]:
    def of(counts: tuple[int, ...], n: int = WIDTH, k: int = DEPTH, **rest: Any) -> Any:
        return partial(grouped, counts=counts, n=n, k=k, **rest)

    fused: dict[str, Any] = {"bias": True, "activation": "relu", "padding": (3, 20)}
    yield _Sweep("few tokens", "bfloat16", of(FEW, k=520, padding=(0, 2)))
    yield _Sweep("many tokens", "bfloat16", of(_MANY, padding=(131, 140)))
    yield _Sweep("300 experts", "bfloat16", of((0, 1, 0, 0, 0, 2, 0, 0, 0, 0) * 30, n=8, k=24))
    yield _Sweep(
        "few tokens, fused, int64",
        "float16",
        of(FEW, bias=True, activation="swish", padding=(1, 0), index_dtype="int64"),
        {"w": transposed},
    )
    yield _Sweep(
        "many tokens, fused, whole tiles",
        "bfloat16",
        of((130, 0, 103), 128, 256, **fused),
        {"w": transposed},
    )
    yield _Sweep(
        "odd sides",
        "float32",
        of((70, 0, 5), 35, 37, bias=True, activation=Clamp(-3, 20), out_dtype="bfloat16"),
    )
    yield _Sweep("few tokens", "float64", of(FEW, 24, 40, **fused))
    yield _Sweep(
        "awkward layouts",
        "bfloat16",
        of(FEW, **fused),
        {"x": transposed, "w": reversed_axes, "bias": transposed}
        | {"offsets": every_other, "out": transposed},
    )
    for title, counts, n, k in (
        ("a layer's prefill", (1500, 0, 129, 3, 640, 0, 255, 1), 520, 1024),
        ("more tiles than cores", (700, 0, 64, 65, 128, 1, 300) * 6, 1160, 200),
        ("a layer's decode", FEW, 1024, 2048),
        ("thousands of experts", (0, 1, 0, 5, 0) * 500, 24, 40),
    ):
        yield _Sweep(title, "bfloat16", of(counts, n, k, **fused), {"w": transposed}, huge=True)


def _segmented_sweeps() -> Iterator[_Sweep]:
    # NaN lies just outside the first four. The others overlap, and are empty or reversed.
    segments = [(1, 2), (3, 6), (7, 9), (11, 141), (144, 296), (150, 215), (192, 256), (9, 9)]
    segments += [(200, 100), (295, 296)]

    def of(m: int, n: int, k: int = 296, **rest: Any) -> Any:
        return partial(segmented, sides=(m, n, k), segments=segments, **rest)

    yield _Sweep("k along a's lines", "bfloat16", of(40, WIDTH))
    yield _Sweep("k along neither's lines", "bfloat16", of(136, WIDTH), {"a": transposed})
    yield _Sweep(
        "k along both's lines, int64",
        "float16",
        of(40, WIDTH, 384, index_dtype="int64", out_dtype="float32"),
        {"b": transposed},
    )
    yield _Sweep("k along b's lines", "float32", of(33, 35, 297), dict.fromkeys("ab", transposed))
    yield _Sweep(
        "awkward layouts",
        "bfloat16",
        of(40, WIDTH),
        {"a": misaligned, "b": reversed_axes, "segments": transposed, "out": every_other},
    )
    yield _Sweep("small results", "float32", of(6, 6), {"a": transposed})
    yield _Sweep(
        "small results", "bfloat16", of(3, 8, 5000, index_dtype="int64"), {"out": transposed}
    )
    long = [(0, 4097), (4097, 4100), (4101, 9000)]
    build = partial(segmented, sides=(264, 392, 9000), segments=long)
    yield _Sweep("a layer's gradient", "bfloat16", build, {"a": transposed}, huge=True)
    yield _Sweep("more tiles than cores", "bfloat16", of(424, 904), {"b": transposed}, huge=True)


def _masked_invariant(trial: Trial, make: Make) -> list[Values]:
    op = masked(make, (200, WIDTH, DEPTH), 32, {"mask_a": ()})
    alone = op.replacing({"a": op.a[64:65], "mask_a": op.mask_a[2:3]})
    return [trial.check(op)[64], trial.check(alone)[0]]


def _gather_invariant(trial: Trial, make: Make) -> list[Values]:
    op = gathered(make, (1, WIDTH, DEPTH), (100,), (3,), b_index=np.arange(100) % 3)
    alone = op.replacing({"a": op.a[50:51], "b_index": op.b_index[50:51].copy()})
    tall = alone.replacing({"a": op.a.reshape(1, 100, DEPTH)})
    return [trial.check(op)[50, 0], trial.check(alone)[0, 0], trial.check(tall)[0, 50]]


def _grouped_invariant(trial: Trial, make: Make) -> list[Values]:
    op = grouped(make, (30, 200), WIDTH, DEPTH)
    alone = op.replacing({"x": op.x[99:100], "offsets": np.array([0, 0, 1], np.int32)})
    return [trial.check(op)[99], trial.check(alone)[0]]


def _segmented_invariant(trial: Trial, make: Make) -> list[Values]:
    op = segmented(make, (136, WIDTH, 296), [(0, 40), (5, 290), (100, 296)])
    moved = {"a": op.a[99:100, 5:].copy(), "b": op.b[5:], "segments": op.segments[1:2] - 5}
    return [trial.check(op)[1, 99], trial.check(op.replacing(moved))[0, 0]]


def _masked_windows(trial: Trial) -> None:
    """The rows of `a` overlap, as those of a signal's sliding windows do."""
    op = masked(partial(trial.normal, dtype="float16"), (40, 40, 32), 32, {"mask_out": ()})
    op.a = np.lib.stride_tricks.sliding_window_view(trial.normal((3, 2, 71), "float16"), 32, -1)
    trial.check(op)


def _batch_invariant(trial: Trial, rows: Callable[[Trial, Make], list[Values]]) -> None:
    # In float32, where no rounding hides the order of a sum.
    with options(batch_invariant=True):
        if len({row.tobytes() for row in rows(trial, partial(trial.normal, dtype="float32"))}) > 1:
            raise Mismatch("a row's bits depend on the rows and problems beside it")


def _same_sign(trial: Trial, kind: str) -> None:
    """Rounding errors pile up here and do not cancel. A float32 result hides none of them."""
    make, sides = partial(trial.positive, dtype="float16"), (136, WIDTH, 9944)
    op: SparseProduct
    if kind == "masked":
        op = masked(make, sides, 128, {"mask_a": ()})
    elif kind == "gather":
        op = gathered(make, sides, (2,), (2,), b_index=[1, 0])
    elif kind == "grouped":
        op = grouped(make, (130, 6), *sides[1:])
    else:
        op = segmented(make, sides, [(0, 9939), (5000, 9944)])
    op.out_dtype = "float32"
    trial.check(op)


def sparse_sweeps() -> Iterator[Case]:
    yield Case("masked: overlapping rows", _masked_windows, op="masked_gemm")
    for kind, sweeps, rows in (
        ("masked", _masked_sweeps, _masked_invariant),
        ("gather", _gather_sweeps, _gather_invariant),
        ("grouped", _grouped_sweeps, _grouped_invariant),
        ("segmented", _segmented_sweeps, _segmented_invariant),
    ):
        op = f"{kind}_gemm"
        for sweep in sweeps():
            yield Case(f"{kind}: {sweep.title}, {sweep.dtype}", sweep.check, sweep.huge, op)
        yield Case(f"{kind}: batch invariant", partial(_batch_invariant, rows=rows), op=op)
        yield Case(f"{kind}: same sign, long k", partial(_same_sign, kind=kind), True, op)
