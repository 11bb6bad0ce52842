import ml_dtypes
import numpy as np
import pytest

import glasshost as gh
from glass_amd.testing import mock_device

MX_TYPES = {
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "e2m1": ml_dtypes.float4_e2m1fn,
}


@pytest.fixture
def mi300():
    with mock_device("gfx942") as device:
        device.trusted = True  # First-use tests would add launches of their own.
        yield device


@pytest.fixture
def mi350():
    with mock_device("gfx950") as device:
        device.trusted = True
        yield device


@pytest.fixture
def mx_product():
    """Makes an MX product on NumPy arrays, with unequal scales, and its exact result."""
    random = np.random.default_rng(0)

    def operand(lines, k, format, orders):
        values = random.choice([-4, -1.5, -1, 0, 0.5, 2, 3], (lines, k))
        codes = values.astype(MX_TYPES[format]).view("uint8")
        if format == "e2m1":
            codes = codes[:, ::2] | codes[:, 1::2] << 4
        scales = random.integers(125, 129, (lines, k // 32), "uint8")
        stored = (np.asarray(x, order=y) for x, y in zip((codes, scales), orders, strict=True))
        return *stored, values * 2 ** (scales.repeat(32, axis=1) - 127.0)

    def make(m, n, k, formats=("e4m3", "e4m3"), orders=("CC", "CC"), **rest):
        """`orders` has that of each operand's codes and scales: C along k, or F across it."""
        a, a_scales, left = operand(m, k, formats[0], orders[0])
        b, b_scales, right = operand(n, k, formats[1], orders[1])
        factors = gh.Dequantize(a, a_scales, formats[0]), gh.Dequantize(b.T, b_scales.T, formats[1])
        return gh.Gemm(*factors, **rest), left @ right.T

    return make
