"""The configuration and the arguments that all the GEMM kernels share."""

from functools import cache

from glasshost.core.kernel import Constant, Launch, Value
from glasshost.core.matrices import Matrices
from glasshost.kit import arguments as pack
from glasshost.kit.source import TYPES, Config, Dialect, Enumerator
from glasshost.kit.structs import Fields, Struct
from glasshost.ops.gemm.problem import GemmProblem
from glasshost.ops.quantize.formats import PLAIN_CODES

# The name and the type of the array behind each field of `Operands`.
_Pointees = tuple[tuple[str | None, str], ...]


def launch(
    dialect: Dialect,
    name: str,
    problem: GemmProblem,
    config: Config,
    *,
    blocks: int,
    threads: int,
    shared_memory: int = 0,
    arrays: Fields | None = None,
    params: Fields | None = None,
    untyped: str | None = None,
) -> Launch:
    """A launch of the GEMM kernel `name`.

    Its `Arrays` is `Operands`, or else a `KernelArrays` with the fields `arrays` and then
    `operands`. Its `Params` is `GemmParams`, or else a `KernelParams` with `gemm` and then the
    fields `params`.

    `untyped` names scratch that stands in for operands. Scratch has no type on Metal, so
    `KernelArrays` then has the fields of `Operands`, with `void` pointers to the scratch.
    """
    operands, gemm = _operands_struct(_pointees(problem)), gemm_params(problem)
    if untyped:
        arrays, config = _operands(_pointees(problem), untyped), {**config, "Typed": operands.type}
    elif arrays:
        arrays = {**arrays, "operands": operands}
    return dialect.launch(
        name,
        {**common_config(problem), **config},
        Struct("KernelArrays", arrays) if arrays else operands,
        Struct("KernelParams", {"gemm": gemm, **params}) if params else gemm,
        blocks=blocks,
        threads=threads,
        shared_memory=shared_memory,
    )


def _pointees(p: GemmProblem) -> _Pointees:
    """`out` stands in for an absent `c` or `bias`, which is never read. `out` may also be `c`."""
    operands = (*_stored(p), p.c or p.out, p.bias or p.out, p.out)
    return tuple([(x.name, x.dtype) if x else (None, "uint8") for x in operands])


def _operands(pointees: _Pointees, untyped: str | None = None) -> Fields:
    a, b, a_scales, b_scales, c, bias, out = (
        (name, None if name == untyped else dtype) for name, dtype in pointees
    )
    return {
        "a": pack.reads(*a),
        "b": pack.reads(*b),
        "a_scales": pack.reads(a_scales[0], "uint8"),
        "b_scales": pack.reads(b_scales[0], "uint8"),
        "c": pack.reads(*c),
        "bias": pack.reads(*bias),
        "out": pack.writes(*out),
    }


@cache
def _operands_struct(pointees: _Pointees) -> Struct:
    return Struct("Operands", _operands(pointees))


def _stored(p: GemmProblem) -> tuple[Matrices, Matrices, Matrices | None, Matrices | None]:
    """`a` and `b` or their codes, and their scales."""
    a, b = p.a_encoded, p.b_encoded
    return (
        a.codes if a else p.a,
        b.codes if b else p.b,
        a.scales if a else None,
        b.scales if b else None,
    )


def common_config(p: GemmProblem) -> Config:
    return {
        "In": TYPES[p.dtype],
        "Sum": TYPES[p.sum_dtype],
        "Real": TYPES[p.epilogue_dtype],
        "C": TYPES[(p.c or p.out).dtype],
        "Bias": TYPES[(p.bias or p.out).dtype],
        "Out": TYPES[p.out.dtype],
        "kRank": max(len(p.batch), 1),
        "do_axpby": p.alpha != "one",
        "use_out_source": p.c is not None,
        "has_bias": p.bias is not None,
        "kActivation": Enumerator(f"Activation::{p.activation or 'none'}"),
    }


def gemm_params(p: GemmProblem) -> Struct:
    """The strides of an MX operand are those of its codes, as they are stored."""
    a, b, a_scales, b_scales = _stored(p)
    rank = len(p.batch)
    out = operand_strides(p.out, rank)
    fields: Fields = {
        "scalars": _scalars(GemmProblem.scalars, p.epilogue_dtype),
        "batch": pack.batch(p.count, p.batch, rank),
        "m": Constant(p.m),
        "n": Constant(p.n),
        "k": Constant(p.k),
        "a": operand_strides(a, rank),
        "b": operand_strides(b, rank),
        "a_scales": operand_strides(a_scales, rank) if a_scales else out,
        "b_scales": operand_strides(b_scales, rank) if b_scales else out,
        "c": operand_strides(p.c, rank) if p.c else out,
        "bias": operand_strides(p.bias, rank) if p.bias else out,
        "out": out,
    }
    return Struct("GemmParams", fields)


@cache
def _scalars(names: tuple[str, ...], dtype: str) -> Struct:
    fields = {name: Value(name, dtype) for name in names}
    return Struct(f"Scalars<{TYPES[dtype]}>", fields, header="batch.h")


def operand_strides(x: Matrices | None, rank: int) -> Struct:
    """MX codes and scales are read at any strides, so lazy ones need not be copied."""
    return pack.strides(x, rank, is_lazy=x is not None and x.dtype in PLAIN_CODES)
