"""What the products share: two factors, for which a `Dequantize` may stand."""

from collections.abc import Mapping
from operator import attrgetter
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

from glasshost.arrays import Array, Layout
from glasshost.core.checks import chosen_dtype, require
from glasshost.core.fields import Nested
from glasshost.core.matrices import Matrices
from glasshost.core.op import Op, Shaped, Shapes
from glasshost.core.problem import Numerics
from glasshost.errors import OpError
from glasshost.ops.fuse.take import Take
from glasshost.ops.gemm.activation import Clamp
from glasshost.ops.gemm.problem import GemmProblem
from glasshost.ops.quantize.op import Dequantize, expansion
from glasshost.ops.quantize.problem import DequantizeProblem
from glasshost.ops.quantize.stored import Stored

# What a factor's name is followed by, for each of the operands of its `Dequantize`.
_SUFFIXES = {"elements": "", **{x: f"_{x}" for x in DequantizeProblem.operands[1:]}}
ENCODED_FACTOR = Nested(Dequantize, _SUFFIXES)
_BESIDE_ENCODED = ("float32", "float16", "bfloat16")


class Factors(NamedTuple):
    """A product's operands, once those that are encoded have been checked."""

    # As a plain product would have them, with a made-up layout for each encoded factor.
    layouts: dict[str, Layout]
    # These two call the factors "a" and "b", as problems do.
    stored: dict[str, Stored]
    expansions: tuple[DequantizeProblem, ...]

    @property
    def stored_layouts(self) -> dict[str, Layout]:
        return {name: y for role, x in self.stored.items() for name, y in x.layouts(role).items()}

    def fields(self, x: Mapping[str, Matrices], dtype: str) -> dict[str, Any]:
        """The factors as a `GemmProblem` has them, given the matrices that are in memory."""
        fields: dict[str, Any] = {"a": x["a"], "b": x["b"]}
        for name, stored in self.stored.items():
            encoded = stored.encoded(name, x)
            fields |= {name: encoded.virtual(dtype, *encoded.sides), f"{name}_encoded": encoded}
        return fields


class Product(Op):
    """The arrays of a factor `b` that is encoded are the operands "b", "b_scales" and so on."""

    __slots__ = ()

    shared_scalars: ClassVar[Mapping[str, float]] = dict.fromkeys(GemmProblem.scalars, 0.0) | {
        "alpha": 1.0
    }

    if TYPE_CHECKING:
        # The two factors, whatever the op calls them, and what most products have.
        a: Array
        b: Array
        activation: str | Clamp | None
        out: Array
        out_dtype: Any

    @property
    def mx_factors(self) -> dict[str, Dequantize]:
        return self.nested

    def arrays(self) -> dict[str, Array]:
        arrays = super().arrays()
        for name, x in arrays.items():
            if isinstance(x, Take):
                raise OpError(
                    f"{name}: a Take is only for a function made by gh.fuse; "
                    "to gather a product's factors, pass a_index or b_index to GatherGemm"
                )
        return arrays

    @classmethod
    def from_recording(cls, arguments: dict[str, Any]) -> Self:
        own = dict(arguments)
        if isinstance(bounds := own.get("activation"), dict):
            own["activation"] = Clamp(**bounds)
        # A scalar's value does not bear on tuning, and format 1 allows some that the ops refuse.
        if "c" not in own:
            own.pop("beta", None)
        own |= {name: 2.0 for name in ("alpha", "beta") if own.get(name, 1) not in (0, 1)}
        return cls(**own)

    def _shape(self, operands: Shapes, name: str) -> tuple[Any, ...]:
        """That of a factor's values, even if `operands` has its codes and scales."""
        if scales := operands.get(f"{name}_scales"):
            return self.mx_factors[name].values_shape(operands[name], scales.shape)
        return operands[name].shape

    def _result(self, operands: Shapes, shape: tuple[Any, ...]) -> dict[str, Shaped]:
        """It has the type of a factor that is not encoded, unless it is told another."""
        nested = self.nested
        plain = [operands[x].dtype for x in self._own_names[:2] if x not in nested] or ["float32"]
        dtype = chosen_dtype("out", operands.get("out"), self.out_dtype, plain[0])
        return {"out": Shaped(shape, dtype)}

    def _factors(self, layouts: Mapping[str, Layout], numerics: Numerics) -> Factors:
        if not (factors := self.mx_factors):
            return Factors(dict(layouts), {}, ())
        plain = {name: x for name, x in layouts.items() if name in self.own_operands}
        stored, expansions, dtype = {}, [], "bfloat16"
        for name in self.operands[:2]:
            if name not in factors and name in layouts:
                dtype = require(layouts, name, layouts[name].shape, _BESIDE_ENCODED).dtype
        for name, role, depth in zip(self.operands, "ab", (-1, -2), strict=False):
            if x := factors.get(name):
                stored[role] = x.stored(layouts, name, depth)
                plain[name] = Layout.contiguous(stored[role].shape, dtype)
                result = x.result(stored[role], layouts, f"{name}_out")
                if x.out is not None:
                    expansions.append(expansion(stored[role], result, numerics, role))
        return Factors(plain, stored, tuple(expansions))


def alias(field: str) -> Any:
    """Another name for a factor."""
    return property(attrgetter(field), lambda op, x: setattr(op, field, x))
