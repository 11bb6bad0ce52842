"""`MergeAttention`, which joins the attention over two sets of keys."""

from collections.abc import Mapping
from dataclasses import KW_ONLY

from glasshost.arrays import Array, Layout
from glasshost.core.checks import require
from glasshost.core.fields import read, written
from glasshost.core.op import Op, Shaped, Shapes, declared, result_layout
from glasshost.core.problem import Numerics
from glasshost.errors import OpError
from glasshost.ops.attention.problem import ATTENTION_TYPES, QUERY_TYPES, MergeProblem


@declared
class MergeAttention(Op):
    """`(out, lse)` over the keys of two parts together, from each part's own `(out, lse)`.

    A part whose `lse` is infinite is empty, and its values are not used.
    """

    name = "merge_attention"

    a: Array = read()
    a_lse: Array = read(is_keyed=False)
    b: Array = read(is_keyed=False)
    b_lse: Array = read(is_keyed=False)
    _: KW_ONLY
    out: Array = written("out", "lse", default=None, may_be={"out": "a", "lse": "a_lse"})

    def result_shapes(self, operands: Shapes) -> dict[str, Shaped]:
        a = operands["a"]
        return {"out": Shaped(a.shape, a.dtype), "lse": Shaped(a.shape[:-1], "float32")}

    def problem(self, layouts: Mapping[str, Layout], numerics: Numerics) -> MergeProblem:
        rank = len(layouts["a"].shape) if "a" in layouts else 0
        a = require(layouts, "a", ("...",) * rank, QUERY_TYPES)
        if not 1 <= rank <= 4:
            raise OpError(f"a: has shape {a.shape}; expected an attention's result, of 1 to 4 axes")
        require(layouts, "b", a.shape, (a.dtype,))
        for name in ("a_lse", "b_lse"):
            require(layouts, name, a.shape[:-1], ("float32",))
        shapes = self.result_shapes(layouts)
        out = result_layout(layouts, "out", shapes["out"], ATTENTION_TYPES * (a.itemsize < 8))
        given = {**layouts, "out": out, "lse": result_layout(layouts, "lse", shapes["lse"])}
        operands = tuple((name, given[name]) for name in self.operands)
        return MergeProblem(self.name, out, numerics, operands, frozenset())
