"""A mixture-of-experts layer whose weights are in gpt-oss's checkpoint layout, on any device.

The MXFP4 bytes go to the device as they are stored, and are never expanded in its memory. The
weights here are random; a checkpoint's tensors of the same names can take their place. The
router is a few lines of NumPy, so that no array library is needed for the GPU.
"""

import argparse
import sys
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

import glasshost as gh

Values = NDArray[Any]

PROJECTIONS = ("gate_up_proj", "down_proj")
FP4 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6], "float32")
ACTIVE_EXPERTS, LIMIT, ALPHA = 4, 7.0, 1.702
TOLERANCE = 1e-2

random = np.random.default_rng(0)


def random_checkpoint(experts: int, width: int) -> dict[str, Values]:
    """Blocks are `[E, out, in / 32, 16]`, scales `[E, out, in / 32]` and biases `[E, out]`."""
    tensors = {"router": random.standard_normal((experts, width)) / width**0.5}
    for name, out in zip(PROJECTIONS, (2 * width, width), strict=True):
        weights = random.standard_normal((experts, out, width), "float32") / width**0.5
        elements, tensors[f"{name}_scales"] = gh.run(gh.Quantize(weights, "e2m1"))
        tensors[f"{name}_blocks"] = elements.reshape(experts, out, -1, 16)
        tensors[f"{name}_bias"] = random.standard_normal((experts, out)).astype(ml_dtypes.bfloat16)
    return tensors


def route(x: Values, router: Values) -> tuple[Values, Values]:
    """Each token's best experts, and the softmax of their logits."""
    logits = x.astype("float32") @ router.T
    ids = np.argsort(-logits, axis=1)[:, :ACTIVE_EXPERTS]
    shares = np.exp(np.take_along_axis(logits, ids, 1) - logits.max(axis=1, keepdims=True))
    return ids, (shares / shares.sum(axis=1, keepdims=True)).astype("float32")


def with_glasshost(checkpoint: dict[str, Values], x: Values, device: str) -> Values:
    def load(name: str) -> tuple[gh.Dequantize, gh.DeviceArray]:
        blocks, scales, bias = (checkpoint[f"{name}_{x}"] for x in ("blocks", "scales", "bias"))
        elements = gh.to_device(blocks.reshape(*blocks.shape[:2], -1), device)
        weights = gh.Dequantize(elements.mT, gh.to_device(scales, device).mT, "e2m1")
        return weights, gh.to_device(bias, device)

    (w_in, bias_in), (w_out, bias_out) = map(load, PROJECTIONS)
    op = gh.MoE(
        x,
        w_in,
        w_out,
        *route(x, checkpoint["router"]),
        activation=gh.ClampedSwiglu(LIMIT, ALPHA),
        gate="interleaved",
        bias_in=bias_in,
        bias_out=bias_out,
    )
    print(f"the layer runs on {gh.explain(op, device=device).candidate}")
    return np.asarray(gh.run(op, device=device), "float32")


def with_numpy(checkpoint: dict[str, Values], x: Values) -> Values:
    def project(name: str, expert: int, rows: Values) -> Values:
        blocks, scales, bias = (
            checkpoint[f"{name}_{part}"][expert] for part in ("blocks", "scales", "bias")
        )
        values = FP4[np.stack([blocks & 15, blocks >> 4], axis=-1)].reshape(*scales.shape, 32)
        weights = np.ldexp(values, scales[..., None].astype("int32") - 127).reshape(len(bias), -1)
        return np.asarray(rows.astype("float32") @ weights.T + bias.astype("float32"))

    (ids, shares), result = route(x, checkpoint["router"]), np.zeros(x.shape, "float32")
    for expert in np.unique(ids):
        tokens, choices = np.nonzero(ids == expert)
        both = project("gate_up_proj", expert, x[tokens])
        gate, linear = np.minimum(both[:, ::2], LIMIT), both[:, 1::2].clip(-LIMIT, LIMIT)
        hidden = gate / (1 + np.exp(-ALPHA * gate)) * (linear + 1)
        result[tokens] += shares[tokens, choices, None] * project("down_proj", expert, hidden)
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--tokens", type=int, default=16)
    parser.add_argument("--experts", type=int, default=8, help="4 or more")
    parser.add_argument("--width", type=int, default=960, help="a multiple of 32; gpt-oss has 2880")
    arguments = parser.parse_args()

    checkpoint = random_checkpoint(arguments.experts, arguments.width)
    x = random.standard_normal((arguments.tokens, arguments.width)).astype(ml_dtypes.bfloat16)
    result = with_glasshost(checkpoint, x, arguments.device)
    expected = with_numpy(checkpoint, x)
    error = abs(result - expected).max() / abs(expected).max()
    print(f"largest difference from NumPy, relative to the largest value: {error:.1e}")
    if not error < TOLERANCE:
        sys.exit("the results disagree")


if __name__ == "__main__":
    main()
