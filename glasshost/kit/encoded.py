"""The host's side of mx.h and mx_loader.h."""

from glasshost.kit.product import has_vector_lines, run_of
from glasshost.kit.source import TYPES, Config, Enumerator
from glasshost.ops.mx_formats import BLOCK, FP4
from glasshost.plugin import Encoded, GemmProblem, Target


def encoded_operands(p: GemmProblem) -> dict[str, Encoded]:
    """By their places in the product, each with k as its columns."""
    both = {"a": p.a_encoded, "b": p.b_encoded and p.b_encoded.T}
    return {name: x for name, x in both.items() if x}


def code_bits(x: Encoded) -> int:
    return 4 if x.format == FP4 else 8


def has_vector_codes(x: Encoded) -> bool:
    """Of an operand whose columns are k."""
    return not x.codes.column_major and has_vector_lines(x.codes)


def codes_spec(x: Encoded, target: Target) -> Config:
    # A lazy array may have any strides, and start at any byte.
    return {
        "Format": TYPES[x.format],
        "T": TYPES[x.codes.dtype],
        "kVectors": not target.is_functional and has_vector_codes(x),
    }


def decoding_spec(x: Encoded, target: Target, dtype: str) -> Config:
    return {
        **codes_spec(x, target),
        "kLoading": Enumerator("Loading::decoding"),
        "To": TYPES[dtype],
        "kColumnMajor": x.codes.column_major,
        "kGathered": False,
    }


def raw_spec(x: Encoded, depth: int) -> Config:
    """For tiles of that depth."""
    byte: Config = {"T": TYPES["uint8"], "kColumnMajor": False, "kGathered": False}
    run = 1 if x.scales.column_major else min(run_of(x.scales), depth // BLOCK)
    return {
        "kLoading": Enumerator("Loading::raw"),
        "Format": TYPES[x.format],
        "Codes": {**byte, "kRun": 16, "kSwizzled": True},
        "Scales": {**byte, "kRun": run, "kSwizzled": False},
        "kGathered": False,
    }
