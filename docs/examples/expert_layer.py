"""A mixture-of-experts layer whose weights are in gpt-oss's checkpoint layout, on any device.

The MXFP4 bytes go to the device as they are stored, and are never expanded in its memory. The
weights here are random; a checkpoint's tensors of the same names can take their place. Routing
and the gate are a few lines of NumPy, so that no array library is needed for the GPU.
"""

import argparse
import sys
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

import glasshost as gh

Values = NDArray[Any]
# Given a projection's name, rows that are sorted by expert, and each expert's offset among them.
Project = Callable[[str, Values, Values], Values]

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


def layer(x: Values, router: Values, project: Project) -> Values:
    logits = x.astype("float32") @ router.T
    chosen = np.argsort(-logits, axis=1)[:, :ACTIVE_EXPERTS]
    shares = np.exp(np.take_along_axis(logits, chosen, 1) - logits.max(axis=1, keepdims=True))
    shares /= shares.sum(axis=1, keepdims=True)
    order = np.argsort(chosen.ravel(), kind="stable")
    offsets = np.searchsorted(chosen.ravel()[order], np.arange(len(router) + 1))

    both = project("gate_up_proj", x[order // ACTIVE_EXPERTS], offsets)
    gate, linear = np.minimum(both[:, ::2], LIMIT), both[:, 1::2].clip(-LIMIT, LIMIT)
    hidden = gate / (1 + np.exp(-ALPHA * gate)) * (linear + 1)
    rows = project("down_proj", hidden.astype(x.dtype), offsets)[np.argsort(order)]
    return np.asarray((rows.reshape(*shares.shape, -1) * shares[..., None]).sum(axis=1))


def with_glasshost(checkpoint: dict[str, Values], device: str) -> Project:
    def load(name: str) -> tuple[gh.Dequantize, gh.DeviceArray]:
        blocks, scales, bias = (checkpoint[f"{name}_{x}"] for x in ("blocks", "scales", "bias"))
        elements = gh.to_device(blocks.reshape(*blocks.shape[:2], -1), device)
        weights = gh.Dequantize(elements.mT, gh.to_device(scales, device).mT, "e2m1")
        return weights, gh.to_device(bias, device)

    loaded = {name: load(name) for name in PROJECTIONS}

    def project(name: str, x: Values, offsets: Values) -> Values:
        weights, bias = loaded[name]
        op = gh.GroupedGemm(x, weights, offsets, bias=bias, out_dtype="float32")
        print(f"{name} runs on {gh.explain(op, device=device).candidate}")
        return np.asarray(gh.run(op, device=device))

    return project


def with_numpy(checkpoint: dict[str, Values]) -> Project:
    def expert(name: str, index: int, x: Values) -> Values:
        blocks, scales, bias = (
            checkpoint[f"{name}_{part}"][index] for part in ("blocks", "scales", "bias")
        )
        values = FP4[np.stack([blocks & 15, blocks >> 4], axis=-1)].reshape(*scales.shape, 32)
        weights = np.ldexp(values, scales[..., None].astype("int32") - 127).reshape(len(bias), -1)
        return np.asarray(x.astype("float32") @ weights.T + bias.astype("float32"))

    def project(name: str, x: Values, offsets: Values) -> Values:
        groups = np.split(x, offsets[1:-1])
        return np.concatenate([expert(name, index, rows) for index, rows in enumerate(groups)])

    return project


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--tokens", type=int, default=16)
    parser.add_argument("--experts", type=int, default=8, help="4 or more")
    parser.add_argument("--width", type=int, default=960, help="a multiple of 32; gpt-oss has 2880")
    arguments = parser.parse_args()

    checkpoint = random_checkpoint(arguments.experts, arguments.width)
    x = random.standard_normal((arguments.tokens, arguments.width)).astype(ml_dtypes.bfloat16)
    result = layer(x, checkpoint["router"], with_glasshost(checkpoint, arguments.device))
    expected = layer(x, checkpoint["router"], with_numpy(checkpoint))
    error = abs(result - expected).max() / abs(expected).max()
    print(f"largest difference from NumPy, relative to the largest value: {error:.1e}")
    if not error < TOLERANCE:
        sys.exit("the results disagree")


if __name__ == "__main__":
    main()
