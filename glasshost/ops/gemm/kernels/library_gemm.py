"""Around a vendor's GEMM library: repacking what it cannot read, finishing what it cannot fuse."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

from glasshost.core.matrices import Matrices
from glasshost.core.recipe import Recipe, Step
from glasshost.kit.sizes import VECTOR_BYTES, has_vector_lines, round_up
from glasshost.kit.source import Dialect
from glasshost.ops.gemm.kernels.elementwise import finish, repack
from glasshost.ops.gemm.kernels.library_call import LibraryCall, Matmul
from glasshost.ops.gemm.problem import GemmProblem
from glasshost.records import record, replace

_MAX_DIMENSION = 2**31 - 1
_CACHE_LINE_BYTES, _WIDEST_BYTES = 128, 8
# Below these, in a side and in multiply-adds, the copies would cost more than they save.
_PADDED_SIDE, _PADDED_WORK = 128, 1 << 31


@record
class LibraryRules:
    """What a BLAS-like library takes, beyond dense lines and one stride through the batch."""

    call: type[LibraryCall]
    # Whether the library's epilogue is right for a problem, and given that all will be aligned.
    fuses: Callable[[GemmProblem, bool], bool]
    # Inputs of these types are widened first.
    lacking: tuple[str, ...] = ()
    # Where sides are padded, m becomes a multiple of this.
    row_unit: int = 1


def library_refusal(problem: GemmProblem) -> str | None:
    if problem.has_no_products:
        return "there is nothing to multiply"
    if max(problem.m, problem.n, problem.k) > _MAX_DIMENSION:
        return "a side does not fit in 32 bits"
    return None


def library_recipe(
    name: str,
    dialect: Dialect,
    rules: LibraryRules,
    problem: GemmProblem,
    settings: Mapping[str, str],
) -> Recipe:
    """Fused if it can be; and should the library then find no algorithm, with our epilogue."""
    p = library_form(problem)

    def separate() -> Recipe:
        return _Builder(dialect, rules, p).separate(name, problem)

    # ReLU and clamp give the same result after the rounding, so they need no wide sums in scratch.
    is_late = p.activation in ("relu", "clamp") and not _can_fuse(p, rules)
    fused = replace(p, activation=None) if is_late else p
    if settings.get("epilogue") == "separate" or not _can_fuse(fused, rules):
        return separate()
    recipe = _Builder(dialect, rules, fused).fused(name, problem, separate)
    if fused is p:
        return recipe
    last = finish(dialect, replace(p, c=None, bias=None, alpha="one"), p.out)
    copies = *recipe.copies, f"out: read again by our kernel, for {p.activation}"
    return replace(
        recipe, steps=(*recipe.steps, last), details={"epilogue": "in_place"}, copies=copies
    )


def makes_copies(rules: LibraryRules, problem: GemmProblem) -> bool:
    """Whether `library_recipe` has any `copies`, without making its launches."""
    p = library_form(problem)
    return not (_can_fuse(p, rules) and _Sides.of(p, rules).fit_all(p))


def most_scratch(p: GemmProblem) -> int:
    """A bound on the bytes of `library_recipe`'s scratch, which is far quicker to find."""
    # A side is padded by less than a vector's elements, and a pitch is under twice its line.
    m, n, k = p.m + VECTOR_BYTES, p.n + VECTOR_BYTES, p.k + VECTOR_BYTES
    return 2 * _WIDEST_BYTES * p.count * (m * k + k * n + 2 * m * n)


def library_form(problem: GemmProblem) -> GemmProblem:
    """The same GEMM, arranged as a library takes it best."""
    fits = problem.count * problem.m <= _MAX_DIMENSION
    return (problem.stacked() if fits else problem).with_row_major_out()


def is_readable(x: Matrices, batch: tuple[int, ...]) -> bool:
    """Whether a leading dimension and one stride through the batch describe it."""
    stride = x.flat_stride(batch)
    in_range = x.length <= x.leading_dimension <= _MAX_DIMENSION
    return x.has_dense_lines and in_range and stride is not None and stride >= 0


def is_row_vector(bias: Matrices) -> bool:
    return bias.is_shared and bias.row_stride == 0 and bias.has_dense_lines


def scratch_matrices(
    like: Matrices, batch: tuple[int, ...], sides: tuple[int, int] | None = None
) -> tuple[Matrices, int]:
    """Scratch of the same name, type and orientation, with every line aligned; and its bytes."""
    rows, columns = sides or (like.rows, like.columns)
    lines, length = (columns, rows) if like.column_major else (rows, columns)
    # Lines that are long enough start on a cache line, which the fastest kernels like.
    unit = _CACHE_LINE_BYTES if length >= _PADDED_SIDE else VECTOR_BYTES
    pitch = round_up(length, unit // like.itemsize)
    count = 1 if like.is_shared else math.prod(batch)
    steps = (lines * pitch * math.prod(batch[axis + 1 :]) for axis in range(len(batch)))
    strides = [pitch * (lines > 1), int(length > 1)][:: -1 if like.column_major else 1]
    batch_strides = tuple(0 if like.is_shared else step for step in steps)
    buffer = Matrices(like.name, like.dtype, rows, columns, strides[0], strides[1], batch_strides)
    return buffer, count * lines * pitch * like.itemsize


def would_drop_nan(p: GemmProblem) -> bool:
    """A library's ReLU and clamp turn NaN into the bound, which only "fast" allows."""
    return p.activation in ("relu", "clamp") and p.numerics.precision != "fast"


def _can_fuse(p: GemmProblem, rules: LibraryRules) -> bool:
    def is_like_out(x: Matrices) -> bool:
        return x.dtype == p.out.dtype and not x.column_major and is_readable(x, p.batch)

    operands = (p.a, p.b, p.out, p.bias) if p.bias else (p.a, p.b, p.out)
    pads = _is_worth_padding(p)
    aligned = pads or all(map(has_vector_lines, operands))
    return (
        p.dtype not in rules.lacking
        and (p.out.dtype in (p.dtype, p.sum_dtype) or (p.a.itemsize, p.out.itemsize) == (1, 2))
        and p.alpha != "zero"  # BLAS would not read a and b, and so hide their NaNs.
        and not would_drop_nan(p)
        and (not p.c or (is_like_out(p.c) and not pads))
        and (not p.bias or (p.bias.dtype == p.out.dtype and is_row_vector(p.bias)))
        and rules.fuses(p, aligned)
    )


def _is_worth_padding(p: GemmProblem) -> bool:
    """Libraries' fast 16-bit kernels want every line aligned, and are several times as fast.

    For FP8 they have no others.
    """
    return p.a.itemsize == 1 or (
        p.a.itemsize == 2
        and min(p.m, p.n, p.k) >= _PADDED_SIDE
        and p.count * p.m * p.n * p.k >= _PADDED_WORK
    )


class _Sides(NamedTuple):
    """Those that the library is given, which may be padded."""

    m: int
    n: int
    k: int
    are_padded: bool

    @classmethod
    def of(cls, p: GemmProblem, rules: LibraryRules) -> "_Sides":
        if not _is_worth_padding(p):
            return cls(p.m, p.n, p.k, False)
        # Only a side along which some operand's lines run needs padding.
        unit = VECTOR_BYTES // p.a.itemsize
        m = round_up(p.m, unit if p.a.column_major else rules.row_unit)
        k = round_up(p.k, 1 if p.a.column_major and not p.b.column_major else unit)
        return cls(m, round_up(p.n, unit), k, True)

    def fit(self, x: Matrices, rows: int, columns: int, batch: tuple[int, ...]) -> bool:
        """Whether the library can take it where it is."""
        readable = (x.rows, x.columns) == (rows, columns) and is_readable(x, batch)
        return readable and (not self.are_padded or has_vector_lines(x))

    def fit_bias(self, p: GemmProblem, bias: Matrices) -> bool:
        return self.n == p.n and not (self.are_padded and bias.alignment < VECTOR_BYTES)

    def fit_all(self, p: GemmProblem) -> bool:
        m, n, k, _ = self
        return (
            self.fit(p.a, m, k, p.batch)
            and self.fit(p.b, k, n, p.batch)
            and self.fit(p.out, m, n, p.batch)
            and (not p.bias or self.fit_bias(p, p.bias))
        )


class _Builder:
    def __init__(self, dialect: Dialect, rules: LibraryRules, problem: GemmProblem) -> None:
        self._dialect, self._rules, self._problem = dialect, rules, problem
        self._steps: list[Step] = []
        self._scratch: dict[str, int] = {}
        self._copies: list[str] = []
        self._sides = _Sides.of(problem, rules)
        self._m, self._n, self._k, _ = self._sides

    def fused(self, name: str, original: GemmProblem, fallback: Callable[[], Recipe]) -> Recipe:
        p = self._with_readable_inputs()
        if p.bias and not self._sides.fit_bias(p, p.bias):
            bias = self._repacked(replace(p.bias, rows=1), p.bias.dtype, 1, self._n)
            p = replace(p, bias=replace(bias, rows=self._m))
        if self._sides.fit(p.out, self._m, self._n, p.batch):
            self._steps.append(Matmul(self._rules.call, p))
        else:
            result = self._buffer("result", p.out, p.out.dtype, self._m, self._n)
            self._steps.append(Matmul(self._rules.call, replace(p, out=result)))
            self._steps.append(repack(self._dialect, p, result, p.out))
            self._copies.append("out: computed in scratch, then copied")
        return self._recipe(name, original, "fused", fallback)

    def separate(self, name: str, original: GemmProblem) -> Recipe:
        p = self._problem
        sums = self._buffer("sums", p.out, p.sum_dtype, self._m, self._n)
        bare = replace(
            self._with_readable_inputs(), c=None, bias=None, out=sums, alpha="one", activation=None
        )
        self._steps += [Matmul(self._rules.call, bare), finish(self._dialect, p, sums)]
        self._copies.append(f"out: summed in {p.sum_dtype} scratch, then finished by our kernel")
        return self._recipe(name, original, "separate")

    def _recipe(
        self,
        name: str,
        original: GemmProblem,
        epilogue: str,
        fallback: Callable[[], Recipe] | None = None,
    ) -> Recipe:
        steps, details, copies = tuple(self._steps), {"epilogue": epilogue}, tuple(self._copies)
        return Recipe(name, original, steps, self._scratch, details, {}, copies, fallback)

    def _with_readable_inputs(self) -> GemmProblem:
        p = self._problem
        a, b = self._readable(p.a, self._m, self._k), self._readable(p.b, self._k, self._n)
        return p if a is p.a and b is p.b else replace(p, a=a, b=b)

    def _readable(self, x: Matrices, rows: int, columns: int) -> Matrices:
        if x.dtype in self._rules.lacking:
            return self._repacked(x, self._problem.sum_dtype, rows, columns)
        fits = self._sides.fit(x, rows, columns, self._problem.batch)
        return x if fits else self._repacked(x, x.dtype, rows, columns)

    def _repacked(self, x: Matrices, dtype: str, rows: int, columns: int) -> Matrices:
        copy = self._buffer(f"{x.name}_copy", x, dtype, rows, columns)
        self._steps.append(repack(self._dialect, self._problem, x, copy))
        self._copies.append(f"{x.name}: repacked into {self._scratch[copy.name]} bytes of scratch")
        return copy

    def _buffer(self, name: str, like: Matrices, dtype: str, rows: int, columns: int) -> Matrices:
        wanted = replace(like, name=name, dtype=dtype)
        buffer, self._scratch[name] = scratch_matrices(wanted, self._problem.batch, (rows, columns))
        return buffer
