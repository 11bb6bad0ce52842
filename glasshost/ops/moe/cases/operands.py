"""Builds layers on NumPy arrays, for cases and self-tests."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from glasshost.arrays.dtypes import numpy_dtype
from glasshost.ops.moe.op import MoE
from glasshost.verify.layouts import transposed
from glasshost.verify.oracle import Values
from glasshost.verify.trial import Trial


class Sizes(NamedTuple):
    tokens: int
    hidden: int
    intermediate: int
    experts: int
    top_k: int

    def __str__(self) -> str:
        return (
            f"{self.tokens}x{self.hidden}x{self.intermediate}, top {self.top_k} of {self.experts}"
        )


def routed(trial: Trial, sizes: Sizes) -> Values:
    """Uneven, with repeats and padding. Expert 1 is idle, if there are more than two."""
    busy = [e for e in range(sizes.experts) if e != 1 or sizes.experts <= 2]
    ids = trial.choice(np.array([*busy, *busy[-1:] * 2] or [-1]), (sizes.tokens, sizes.top_k))
    ids.reshape(-1)[2::7] = -1
    return ids.astype(np.int32)


def layer(
    trial: Trial,
    sizes: Sizes,
    dtype: str,
    *,
    ids: Values | None = None,
    bias: bool = False,
    integers: bool = False,
    **settings: Any,
) -> MoE:
    """Weights are stored as checkpoints have them. What does not count is NaN.

    The gate's sums lie where the activations bend, unless all values are `integers`.
    """
    ids = routed(trial, sizes) if ids is None else ids
    tokens, hidden, intermediate, experts, _ = sizes
    projected = intermediate * (2 if settings.get("gate", "halves") else 1)
    draw: Callable[..., Values] = trial.integers if integers else trial.normal

    def make(shape: tuple[int, ...], depth: int = 1) -> Values:
        scale = 1 if integers else max(depth, 1) ** -0.5
        return (draw(shape, "float64") * scale).astype(numpy_dtype(dtype))

    def by_expert(*shape: int, depth: int = 1) -> Values:
        values = make((experts, *shape), depth)
        values[~np.isin(np.arange(experts), ids)] = np.nan
        return values

    x, weights = make((tokens, hidden)), draw(ids.shape, "float32")
    x[(ids == -1).all(1)] = weights[ids == -1] = np.nan
    return MoE(
        x,
        transposed(by_expert(hidden, projected, depth=hidden)),
        transposed(by_expert(intermediate, hidden, depth=intermediate)),
        ids,
        weights,
        bias_in=by_expert(projected) if bias else None,
        bias_out=by_expert(hidden) if bias else None,
        **settings,
    )
