"""The host's side of encoded.h and scaling.h. An operand has k as its columns here."""

from glasshost.core.kernel import Argument, Constant, Value
from glasshost.core.matrices import Matrices
from glasshost.core.target import Target
from glasshost.kit import arguments as pack
from glasshost.kit.sizes import ceil_div, has_vector_lines
from glasshost.kit.source import TYPES, Config, Type
from glasshost.kit.structs import Fields, Struct
from glasshost.ops.quantize.encoded import PARTS, Encoded

# The kernels find a value's block in 32 bits, and may count a little past an edge.
_MAX_SIDE = 2**31 - 2**12
# The formats whose names differ from those of the types that hold them.
_BYTE_FORMATS = {"uint8": Type("Uint8"), "int8": Type("Int8"), "uint4": Type("Uint4")}


def format_type(name: str) -> Type:
    """The C++ format of codes, or of an array of zero points or biases. See formats.h."""
    if name in _BYTE_FORMATS:
        return _BYTE_FORMATS[name]
    return TYPES[name] if name.startswith(("float8", "float4")) else Type(f"Native<{TYPES[name]}>")


def sides_refusal(x: Encoded) -> str | None:
    if not x.is_mx and max(x.sides) > _MAX_SIDE:
        return f"a side of {x.codes.name} does not fit in 32 bits"
    return None


def is_packed_along_k(x: Encoded) -> bool:
    return x.packed_axis == 1 or x.codes_per_item == 1


def has_vector_codes(x: Encoded) -> bool:
    return is_packed_along_k(x) and not x.codes.column_major and has_vector_lines(x.codes)


def has_blocks_of(x: Encoded, depth: int) -> bool:
    """Whether each aligned stretch of k of that depth lies within one block."""
    return x.block[1] % depth == 0 or x.block[1] >= x.sides[1]


def scaling_spec(x: Encoded, real: str = "float32") -> Config:
    """The `Spec` of scaling.h, with the codes' `Format` and `T`."""
    return {
        "Format": format_type(x.format),
        "T": TYPES[x.codes.dtype],
        "Real": TYPES[real],
        "Scales": Type("E8M0") if x.scales.dtype == "uint8" else format_type(x.scales.dtype),
        "Zeros": format_type(x.zeros.dtype if x.zeros else "uint8"),
        "Biases": format_type(x.biases.dtype if x.biases else "uint8"),
        "kIsMx": x.is_mx,
        "has_zeros": bool(x.zeros or x.zeros_scalar),
        "has_zeros_array": bool(x.zeros),
        "has_biases": bool(x.biases),
        "has_factor": bool(x.factor or x.factor_scalar),
        "has_factor_array": bool(x.factor),
    }


def codes_spec(x: Encoded, target: Target, piece: int = 16, real: str = "float32") -> Config:
    """The `Spec` of encoded.h, for pieces of that many codes."""
    return {
        **scaling_spec(x, real),
        "kPackedAlongK": is_packed_along_k(x),
        # A lazy array may have any strides, and start at any byte.
        "kVectors": not target.is_functional and has_vector_codes(x),
        "kWholePieces": x.is_mx or x.sides[1] % piece == 0,
        "kOneBlock": x.is_mx or has_blocks_of(x, piece),
    }


def part_pointees(x: Encoded) -> tuple[tuple[str | None, str], ...]:
    """The name and the item type of each array but the codes. An absent one has no name."""
    arrays = (x.by_part.get(part) for part in PARTS[1:])
    return tuple([(y.name, _item_type(y.dtype)) if y else (None, "uint8") for y in arrays])


def _item_type(dtype: str) -> str:
    return "uint8" if dtype in ("int8", "float8_e4m3fn") else dtype


def stored_strides(x: Matrices | None, rank: int) -> Struct:
    """An encoded operand's arrays are read at any strides, so lazy ones need not be copied."""
    return pack.strides(x, rank, is_lazy=True)


def part_strides(place: str, x: Encoded, rank: int) -> Fields:
    """Of each array but the codes, named as `encoded_a` and `encoded_b` expect."""
    return {f"{place}_{part}": stored_strides(x.by_part.get(part), rank) for part in PARTS[1:]}


def blocks_struct(x: Encoded) -> Struct:
    def number(name: str | None) -> Argument:
        return Value(name, "float32") if name else Constant(0.0, "float32")

    fields: Fields = {
        "lines": _block_side(x.block[0]),
        "depth": _block_side(x.block[1]),
        "zero": number(x.zeros_scalar),
        "factor": number(x.factor_scalar),
    }
    return Struct("Blocks", fields, header="scaling.h")


def _block_side(side: int) -> Struct:
    length = min(side, 2**31)
    shift = 31 + (length - 1).bit_length()
    fields = pack.int64s(length=length, multiplier=ceil_div(1 << shift, length), shift=shift)
    return Struct("BlockSide", fields, header="scaling.h")
