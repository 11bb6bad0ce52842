"""The problem that `Gemm` and `Gemv` both come to."""

import math
from collections.abc import Callable
from dataclasses import field
from itertools import compress
from typing import Any, ClassVar, Literal

from glasshost.arrays.dtypes import FLOATS
from glasshost.arrays.layout import Layout
from glasshost.core.matrices import Matrices
from glasshost.core.problem import Problem, Sizes, misalignment
from glasshost.ops.gemm.activation import ACTIVATIONS
from glasshost.ops.quantize.encoded import Encoded
from glasshost.ops.quantize.problem import DequantizeProblem
from glasshost.records import cached_property, record, replace

GEMM_FEATURES = frozenset(
    {*FLOATS, *ACTIVATIONS, "batch", "strided", "mixed_types", "alpha", "c", "bias"}
    | {"batch_invariant"}
)
GEMM_FORM_WORDS = frozenset(
    f"{what}_{name}"
    for what in ("transposed", "shared", "mx", "quantized")
    for name in ("a", "b", "out")
)


@record
class GemmProblem(Problem):
    """`out = activation(alpha * a @ b + beta * c + bias)` for each index of `batch`.

    `c` and `bias` are broadcast to `[m, n]`; `c` is None when beta is 0. A Gemv has `n == 1`.
    """

    operands: ClassVar[tuple[str, ...]] = ("a", "b", "c", "bias", "out")
    scalars: ClassVar[tuple[str, ...]] = ("alpha", "beta", "low", "high")

    batch: tuple[int, ...]
    a: Matrices
    b: Matrices
    c: Matrices | None
    bias: Matrices | None
    out: Matrices
    alpha: Literal["zero", "one", "other"]
    activation: str | None
    # With one of these, `a` or `b` is virtual, and its strides address nothing.
    a_encoded: Encoded | None = None
    b_encoded: Encoded | None = None

    @cached_property
    def m(self) -> int:
        return self.out.rows

    @cached_property
    def n(self) -> int:
        return self.out.columns

    @cached_property
    def k(self) -> int:
        return self.a.columns

    @cached_property
    def count(self) -> int:
        return math.prod(self.batch)

    @property
    def is_empty(self) -> bool:
        return 0 in self.result.shape and super().is_empty

    @cached_property
    def has_no_products(self) -> bool:
        return self.k == 0 or 0 in self.result.shape

    @property
    def dtype(self) -> str:
        return self.a.dtype

    @property
    def encoded(self) -> list[Encoded]:
        return list(filter(None, (self.a_encoded, self.b_encoded)))

    @property
    def stored(self) -> list[Matrices]:
        """What is in memory of `a` and `b`."""
        return [*_parts(self.a, self.a_encoded), *_parts(self.b, self.b_encoded)]

    @property
    def dtypes(self) -> dict[str, str]:
        return {x.name: x.dtype for x in (*self.stored, self.c, self.bias, self.out) if x}

    @property
    def sum_dtype(self) -> str:
        return "float64" if self.dtype == "float64" else "float32"

    @property
    def epilogue_dtype(self) -> str:
        """Wide enough for the sums and for the result, so that there is one rounding."""
        return "float64" if self.out.dtype == "float64" else self.sum_dtype

    @property
    def kind(self) -> str:
        orders = "".join("NT"[x.column_major] for x in (self.a, self.b, self.out))
        formats = (x.kind for x in self.encoded)
        return " ".join([super().kind, orders, f"alpha={self.alpha}", *formats])

    @cached_property
    def features(self) -> frozenset[str]:
        dtype, c, bias = self.dtype, self.c, self.bias
        used = {dtype}
        for x in (*self.stored, c, self.out):
            if x and not self._is_plain(x):
                used.add("strided")
        if bias and max(bias.row_stride, bias.column_stride, key=abs) != 1:
            used.add("strided")
        if self.out.dtype != dtype or (c and c.dtype != dtype) or (bias and bias.dtype != dtype):
            used.add("mixed_types")
        for encoded in self.encoded:
            used |= {encoded.scheme, encoded.format}
        others = ("batch", "alpha", "c", "bias", self.activation or "")
        are_used = (self.count != 1, self.alpha != "one", c, bias, self.activation)
        return super().features.union(used, compress(others, are_used))

    @property
    def form_words(self) -> set[str]:
        shared = {f"shared_{x.name}" for x in (self.a, self.b) if self.batch and x.is_shared}
        return misalignment((*self.stored, self.out)) | shared | self.storage_words

    @property
    def storage_words(self) -> set[str]:
        """The operands that are transposed, and those that are encoded."""
        transposed = (x for x in (self.a, self.b, self.out) if x.column_major and x.columns > 1)
        encoded = (f"{x.scheme}_{x.codes.name}" for x in self.encoded)
        return {*(f"transposed_{x.name}" for x in transposed), *encoded}

    @property
    def tuning_sizes(self) -> tuple[Sizes, Sizes]:
        """Rows that all meet one `b` are tokens. A Gemv's sides are named as `Gemv` names them."""
        if self.op == "gemv":
            return {"m": self.m, "n": self.k}, {"batch": self.count}
        return self.sides_and_batch(rows_grow=self.b.is_shared)

    def sides_and_batch(self, rows_grow: bool) -> tuple[Sizes, Sizes]:
        if rows_grow:
            return {"n": self.n, "k": self.k}, {"m": self.m, "batch": self.count}
        return {"m": self.m, "n": self.n, "k": self.k}, {"batch": self.count}

    def _is_plain(self, x: Matrices) -> bool:
        return (x.columns == 1 or not x.column_major) and x.is_packed(self.batch)

    def map_outputs(self, change: Callable[[Matrices], Matrices], **more: Any) -> "GemmProblem":
        """The problem with `change` applied to `c`, `bias` and `out`, which all are `[m, n]`.

        `more` replaces other fields.
        """
        c, bias = self.c and change(self.c), self.bias and change(self.bias)
        return replace(self, c=c, bias=bias, out=change(self.out), **more)

    def stacked(self) -> "GemmProblem":
        """Many products with one `b` as one tall product, if their rows are evenly spaced."""
        if len(self.batch) != 1 or not self.b.is_shared:
            return self
        encoded = self.a_encoded
        if encoded and not encoded.is_mx and not _has_separate_rows(encoded):
            return self
        operands = [x for x in (*_parts(self.a, self.a_encoded), self.c, self.bias, self.out) if x]
        if self.m > 1 and any(x.batch_strides[0] != self.m * x.row_stride for x in operands):
            return self

        def stack(x: Matrices) -> Matrices:
            stride = x.row_stride if self.m > 1 else x.batch_strides[0] * (self.count > 1)
            return replace(x, rows=self.count * self.m, row_stride=stride, batch_strides=())

        def alone(x: Matrices) -> Matrices:
            return replace(x, batch_strides=())

        if encoded:
            encoded = replace(encoded.map(stack), factor=encoded.factor and alone(encoded.factor))
        return self.map_outputs(
            stack,
            batch=(),
            a=stack(self.a),
            b=alone(self.b),
            a_encoded=encoded,
            b_encoded=self.b_encoded and self.b_encoded.map(alone),
        )

    def with_row_major_out(self) -> "GemmProblem":
        return self.transposed() if self.out.column_major else self

    def transposed(self) -> "GemmProblem":
        """`b.T @ a.T`. Operands keep their names."""
        a, b = (x and x.T for x in (self.b_encoded, self.a_encoded))
        return self.map_outputs(lambda x: x.T, a=self.b.T, b=self.a.T, a_encoded=a, b_encoded=b)

    def __str__(self) -> str:
        sides = (self.m, self.k) if self.op == "gemv" else (self.m, self.n, self.k)
        batch = f", batch {self.count}" if self.count != 1 else ""
        extras = sorted(self.features - {self.dtype, "batch"})
        return ", ".join([f"{self.op} {'x'.join(map(str, sides))}{batch}", self.dtype, *extras])


def _parts(x: Matrices, encoded: Encoded | None) -> tuple[Matrices, ...]:
    return encoded.parts if encoded else (x,)


def _has_separate_rows(x: Encoded) -> bool:
    """Whether a row means the same in whichever matrix of the batch it lies."""
    return x.block[0] == 1 and x.packed_axis == 1 and (x.factor is None or x.factor.is_shared)


def encoded_operands_of(*factors: str) -> tuple[str, ...]:
    """The operands that a product has after its own, if those factors may be encoded."""
    return tuple(f"{x}_{part}" for part in DequantizeProblem.operands[1:] for x in factors)


def encoded_scalars_of(*factors: str) -> tuple[str, ...]:
    return tuple(f"{x}_{name}" for x in factors for name in DequantizeProblem.scalars)


@record
class MxProblem(Problem):
    """A product with an encoded operand. It has its plain kin's `op`, and more arguments."""

    # One for each `Dequantize` that has an `out`, on the product's operands: "a", "a_scales" and
    # "a_out". A candidate must write them too, even if the product's own result is empty.
    expansions: tuple[DequantizeProblem, ...] = field(default=(), kw_only=True)

    @property
    def outputs(self) -> dict[str, Layout]:
        return super().outputs | {x.values.name: x.result for x in self.expansions}

    @property
    def dtypes(self) -> dict[str, str]:
        return super().dtypes | {x.values.name: x.dtype for x in self.expansions}

    @property
    def features(self) -> frozenset[str]:
        return super().features | ({"materialised"} if self.expansions else set())


@record
class MxGemmProblem(MxProblem, GemmProblem):
    operands = (*GemmProblem.operands, *encoded_operands_of("a", "b"))
    scalars = (*GemmProblem.scalars, *encoded_scalars_of("a", "b"))


@record
class MxGemvProblem(MxProblem, GemmProblem):
    operands = (*GemmProblem.operands, *encoded_operands_of("a"))
    scalars = (*GemmProblem.scalars, *encoded_scalars_of("a"))
