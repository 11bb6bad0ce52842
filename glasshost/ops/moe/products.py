"""A layer's two grouped products, as subproblems on its scratch.

The pairs are sorted by expert, and a pair's place in that order is its row in each buffer.
"""

from glasshost.arrays import Layout
from glasshost.core.subproblem import Subproblem
from glasshost.ops.moe.problem import BIASES, MoeProblem
from glasshost.ops.quantize.op import Dequantize
from glasshost.ops.quantize.problem import DequantizeProblem
from glasshost.ops.sparse.op import GroupedGemm
from glasshost.ops.sparse.problem import GroupedProblem

# The scratch that has a product's rows: first the gathered tokens, then the hidden activations.
ROWS = "rows"
# That which has its results. They are not rounded, so they have the type of the sums.
SUMS = "sums"
OFFSETS = "offsets"


def grouped_product(p: MoeProblem, name: str) -> GroupedGemm:
    """That of `w_in` or of `w_out`, on specs."""
    k, n = (p.hidden, p.projected) if name == "w_in" else (p.intermediate, p.hidden)
    return GroupedGemm(
        Layout.contiguous((p.pairs, k), p.dtype),
        _weights(p, name),
        Layout.contiguous((p.experts + 1,), "int32"),
        bias=p.layouts.get(BIASES[name]),
        out=Layout.contiguous((p.pairs, n), p.sum_dtype),
    )


def grouped_problem(p: MoeProblem, name: str) -> GroupedProblem:
    op = grouped_product(p, name)
    return op.problem(op.arrays(), p.numerics)


def product_step(p: MoeProblem, name: str) -> Subproblem:
    op = grouped_product(p, name)
    names = {"x": ROWS, "offsets": OFFSETS, "out": SUMS}
    own = (x for x in (*op.arrays(), *op.scalars) if x.partition("_")[0] == "w")
    names |= {x: name + x.removeprefix("w") for x in own}
    return Subproblem(op, names | ({} if op.bias is None else {"bias": BIASES[name]}))


def products_scratch(p: MoeProblem) -> dict[str, int]:
    rows = Layout.contiguous((p.pairs, max(p.hidden, p.intermediate)), p.dtype)
    sums = Layout.contiguous((p.pairs, max(p.hidden, p.projected)), p.sum_dtype)
    return {OFFSETS: 4 * (p.experts + 1), ROWS: rows.nbytes, SUMS: sums.nbytes}


def _weights(p: MoeProblem, name: str) -> Layout | Dequantize:
    for x in p.encodings:
        if x.name == name:
            parts = {part: f"{name}_{part}" for part in DequantizeProblem.operands[1:]}
            arrays = {part: p.layouts[own] for part, own in parts.items() if own in p.layouts}
            op = Dequantize(p.layouts[name], None, x.format, block=x.block, axis=x.axis)
            return op.replacing({"zeros": x.zeros, "factor": x.factor} | arrays)
    return p.layouts[name]
