"""The masked, gather, grouped and segmented products, and their validation."""

from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, replace
from typing import Any

from glasshost.arrays import Array, Layout
from glasshost.arrays.dtypes import FLOATS
from glasshost.arrays.layout import alignment_of
from glasshost.core import checks
from glasshost.core.checks import INDICES, broadcast, require
from glasshost.core.fields import (
    constant,
    declare,
    read,
    result_dtype_setting,
    written,
)
from glasshost.core.matrices import Matrices, merge_batch_axes
from glasshost.core.op import Shaped, Shapes, declared, result_layout
from glasshost.core.problem import Numerics
from glasshost.ops.gemm.activation import ACTIVATION, Clamp, activation_name
from glasshost.ops.gemm.checks import require_factors, require_types
from glasshost.ops.gemm.factors import ENCODED_FACTOR, Factors, Product, alias
from glasshost.ops.gemm.problem import GemmProblem
from glasshost.ops.sparse.problem import (
    GatherProblem,
    GroupedProblem,
    MaskedProblem,
    MxGatherProblem,
    MxGroupedProblem,
    Pool,
    SegmentedProblem,
    SparseProblem,
)

_BLOCK_SIZES = (32, 64, 128)


class SparseProduct(Product):
    """A product that is block-sparse or indexed."""

    __slots__ = ()

    def _sides(self, operands: Shapes) -> tuple[Any, Any]:
        return operands["a"].shape[-2], self._shape(operands, "b")[-1]

    def _common(
        self,
        kind: type[SparseProblem],
        factors: Factors,
        numerics: Numerics,
        *,
        pooled: Iterable[str] = (),
        steering: Mapping[str, Layout] = {},
    ) -> dict[str, Any]:
        """The fields of every `SparseProblem`, once its operands' shapes are known to fit."""
        layouts, (first, second) = factors.layouts, self.operands[:2]
        floats = {name: x for name, x in layouts.items() if name in (first, second, "bias", "out")}
        shaped = self.result_shapes(layouts)["out"]
        require_types(floats, first, second, shaped.dtype)
        result, shape = result_layout(layouts, "out", shaped), shaped.shape
        names = dict(zip(self.operands, kind.operands, strict=True))
        given = {names[name]: x for name, x in layouts.items()} | {"out": result}
        given |= (stored := factors.stored_layouts)

        dense = {x: given[x] for x in ("a", "b", *stored, "bias", "out") if x in given}
        if "bias" in dense:
            dense["bias"] = _as_row(dense["bias"])
        dense |= {name: _first_matrix(dense[name]) for name in dense.keys() & pooled}
        operands = [
            Matrices.of(name, x, len(shape) - 2) for name, x in (dense | dict(steering)).items()
        ]
        batch, operands = merge_batch_axes(shape[:-2], operands)
        x = {each.name: each for each in operands}
        bias = replace(x["bias"], rows=shape[-2]) if "bias" in x else None
        product = GemmProblem(
            op="gemm",
            result=result,
            numerics=numerics,
            batch=batch,
            c=None,
            bias=bias,
            out=x["out"],
            alpha="one",
            activation=activation_name(self.activation),
            **factors.fields(x, x["a"].dtype),
        )
        return {
            "result": result,
            "numerics": numerics,
            "given": tuple((name, given[name]) for name in kind.operands if name in given),
            "product": product,
            "steering": tuple(x[name] for name in steering),
            **({"expansions": factors.expansions} if factors.stored else {}),
        }


@declared
class MaskedGemm(SparseProduct):
    """`a @ b`, where each square block whose mask entry is False counts as zero, and is not read.

    A mask is `[..., rows, columns]` in blocks, rounded up. Batch dimensions broadcast.
    """

    name = "masked_gemm"
    activation = None

    a: Array = read()
    b: Array = read()
    _: KW_ONLY
    block_size: int = constant("SymInt", default=64)
    mask_out: Array = read(default=None)
    mask_a: Array = read(default=None)
    mask_b: Array = read(default=None)
    out: Array = written(default=None)
    out_dtype: Any = result_dtype_setting(default=None)

    def result_shapes(self, operands: Shapes) -> dict[str, Shaped]:
        batch: tuple[Any, ...] = ()
        for name in filter(operands.__contains__, ("a", "b", "mask_out", "mask_a", "mask_b")):
            batch = broadcast(name, batch, operands[name].shape[:-2])
        return self._result(operands, (*batch, *self._sides(operands)))

    def problem(self, layouts: Mapping[str, Layout], numerics: Numerics) -> MaskedProblem:
        size = checks.one_of("block_size", self.block_size, _BLOCK_SIZES)
        require_factors(layouts, "b")
        (m, n), k, masks = self._sides(layouts), layouts["a"].shape[-1], {}
        for name, sides in (("mask_out", (m, n)), ("mask_a", (m, k)), ("mask_b", (k, n))):
            if name in layouts:
                blocks = (-(-side // size) for side in sides)
                masks[name] = require(
                    layouts, name, (*layouts[name].shape[:-2], *blocks), ("bool",)
                )
        factors = self._factors(layouts, numerics)
        common = self._common(MaskedProblem, factors, numerics, steering=masks)
        return MaskedProblem(self.name, **common, block_size=size)


@declared
class GatherGemm(SparseProduct):
    """`out[i] = activation(a[a_index[i]] @ b[b_index[i]] + bias[b_index[i]])`.

    An index counts through all of its operand's batch dimensions, and -1 gives zeros. The two
    broadcast, and an operand without one broadcasts by its own batch dimensions. A `Dequantize`
    may stand for `b`.
    """

    name = "gather_gemm"

    a: Array = read()
    b: Array = read(nested=ENCODED_FACTOR)
    _: KW_ONLY
    a_index: Array = read(default=None)
    b_index: Array = read(default=None)
    bias: Array = read(default=None, is_keyed=False)
    activation: str | Clamp | None = declare(ACTIVATION, default=None)
    out: Array = written(default=None)
    out_dtype: Any = result_dtype_setting(default=None)

    def result_shapes(self, operands: Shapes) -> dict[str, Shaped]:
        batch: tuple[Any, ...] = ()
        for name in "ab":
            if index := operands.get(role := f"{name}_index"):
                batch = broadcast(role, batch, index.shape)
            else:
                batch = broadcast(name, batch, operands[name].shape[:-2])
        return self._result(operands, (*batch, *self._sides(operands)))

    def problem(self, layouts: Mapping[str, Layout], numerics: Numerics) -> GatherProblem:
        factors = self._factors(layouts, numerics)
        layouts, kind = factors.layouts, MxGatherProblem if factors.stored else GatherProblem
        *_, k = checks.require_matrices(layouts, "a")
        *experts, _, n = checks.require_matrices(layouts, "b")
        require(layouts, "b", (*experts, k, n), FLOATS)
        if "bias" in layouts:
            require(layouts, "bias", (*experts, n), FLOATS)

        steering, pools, stored = {}, {}, factors.layouts | factors.stored_layouts
        for name, *others in (("a",), ("b", "bias", *factors.stored_layouts)):
            if index := layouts.get(role := f"{name}_index"):
                require(layouts, role, index.shape, INDICES)
                steering[role] = replace(
                    index, shape=(*index.shape, 1, 1), strides=(*index.strides, 0, 0)
                )
                pools[name] = _pool({x: stored[x] for x in (name, *others) if x in stored})
        pooled = [x.name for pool in pools.values() for x in pool.members]
        common = self._common(kind, factors, numerics, pooled=pooled, steering=steering)
        return kind(self.name, **common, a_pool=pools.get("a"), b_pool=pools.get("b"))


@declared
class GroupedGemm(SparseProduct):
    """Rows `offsets[e]:offsets[e + 1]` of `x [T, K]` times `w[e]`, of `w [E, K, N]`.

    `bias` is `[E, N]`. Rows outside all groups give zeros. A `Dequantize` may stand for `w`.
    """

    name = "grouped_gemm"
    a, b = alias("x"), alias("w")

    x: Array = read()
    w: Array = read(nested=ENCODED_FACTOR)
    offsets: Array = read(is_keyed=False)
    _: KW_ONLY
    bias: Array = read(default=None, is_keyed=False)
    activation: str | Clamp | None = declare(ACTIVATION, default=None)
    out: Array = written(default=None)
    out_dtype: Any = result_dtype_setting(default=None)

    def result_shapes(self, operands: Shapes) -> dict[str, Shaped]:
        return self._result(operands, (operands["x"].shape[0], self._shape(operands, "w")[-1]))

    def problem(self, layouts: Mapping[str, Layout], numerics: Numerics) -> GroupedProblem:
        factors = self._factors(layouts, numerics)
        layouts, kind = factors.layouts, MxGroupedProblem if factors.stored else GroupedProblem
        _, k = require(layouts, "x", ("T", "K"), FLOATS).shape
        experts, _, n = require(layouts, "w", ("E", k, "N"), FLOATS).shape
        require(layouts, "offsets", (experts + 1,), INDICES)
        members = {"b": layouts["w"]}
        if "bias" in layouts:
            members["bias"] = require(layouts, "bias", (experts, n), FLOATS)
        members |= factors.stored_layouts
        common = self._common(kind, factors, numerics, pooled=members)
        return kind(self.name, **common, experts=_pool(members))


@declared
class SegmentedGemm(SparseProduct):
    """`out[s] = a[:, i:j] @ b[i:j]` for each row `(i, j)` of `segments [S, 2]`.

    Segments may overlap. One with `j <= i` gives zeros.
    """

    name = "segmented_gemm"
    activation = None

    a: Array = read()
    b: Array = read()
    segments: Array = read()
    _: KW_ONLY
    out: Array = written(default=None)
    out_dtype: Any = result_dtype_setting(default=None)

    def result_shapes(self, operands: Shapes) -> dict[str, Shaped]:
        return self._result(operands, (operands["segments"].shape[0], *self._sides(operands)))

    def problem(self, layouts: Mapping[str, Layout], numerics: Numerics) -> SegmentedProblem:
        _, k = require(layouts, "a", ("M", "K"), FLOATS).shape
        require(layouts, "b", (k, "N"), FLOATS)
        require(layouts, "segments", ("S", 2), INDICES)
        factors = self._factors(layouts, numerics)
        common = self._common(SegmentedProblem, factors, numerics)
        return SegmentedProblem(self.name, **common)


def _as_row(bias: Layout) -> Layout:
    *batch, length = bias.shape
    return replace(
        bias, shape=(*batch, 1, length), strides=(*bias.strides[:-1], 0, bias.strides[-1])
    )


def _first_matrix(x: Layout) -> Layout:
    """With the alignment that all of them have."""
    steps = (step * x.itemsize for n, step in zip(x.shape[:-2], x.strides, strict=False) if n > 1)
    return Layout(x.shape[-2:], x.strides[-2:], x.dtype, alignment_of(x.alignment, *steps))


def _pool(layouts: Mapping[str, Layout]) -> Pool:
    matrices = {name: _as_row(x) if name == "bias" else x for name, x in layouts.items()}
    batch = next(iter(matrices.values())).shape[:-2]
    members = [Matrices.of(name, x, len(batch)) for name, x in matrices.items()]
    batch, members = merge_batch_axes(batch, members)
    return Pool(batch, tuple(members))
