"""The formats of codes, and the types of the arrays that hold an encoded tensor."""

from glasshost.arrays.dtypes import E8M0, FLOATS, FP4_PAIRS, FP8, ITEMSIZE

# How many MX elements share a scale.
BLOCK = 32

FP4 = "float4_e2m1fn"
# What each of the ops' names for an MX format means, unless the array's type says FNUZ.
FORMATS = {"e4m3": "float8_e4m3fn", "e5m2": "float8_e5m2", "e2m1": FP4}
# The bits of each integer format, which has the same name in ops and in problems.
INTEGER_BITS = {"uint4": 4, "uint8": 8, "int8": 8}
ALL_FORMATS = FORMATS | {name: name for name in INTEGER_BITS}
CODE_BITS = {**dict.fromkeys(FP8, 8), FP4: 4, **INTEGER_BITS}

QUANTIZED_TYPES = ("float32", "float16", "bfloat16")
ROUNDINGS = ("floor", "rceil")

# The format of each type of array that has one.
TYPED_CODES = {**{name: name for name in FP8}, FP4_PAIRS: FP4}
# The types that codes have in problems, and all those that they may come in.
PLAIN_CODES = ("uint8", "uint32")
CODE_TYPES = (*PLAIN_CODES, "int8", "int32", *TYPED_CODES)
SCALE_TYPES = ("uint8", E8M0)
FLOAT_SCALE_TYPES = (*QUANTIZED_TYPES, "float8_e4m3fn")
ZERO_TYPES = ("uint8", "int8", "int32", *QUANTIZED_TYPES)

# "materialised" is not among them: a candidate that handles it has more to write.
MX_FEATURES = frozenset({"mx", "rceil", *FP8, FP4})
# Those of every other encoded operand.
QUANTIZED_FEATURES = frozenset({"quantized", *CODE_BITS})
SCALING_FEATURES = MX_FEATURES | {*FLOATS, "batch_invariant"}


def codes_per_item(format: str, dtype: str) -> int:
    return 8 * ITEMSIZE[dtype] // CODE_BITS[format]


def codes_per_block(format: str, dtype: str) -> int:
    """How many items of an array of that type hold one MX block."""
    return BLOCK // codes_per_item(format, dtype)
