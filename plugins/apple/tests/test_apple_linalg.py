"""Generated kernels on Metal, where a result is a new array and scratch has no type."""

import mlx.core as mx
import numpy as np
import pytest

import glasshost as gh
from glasshost.ops.linalg.kernels import tiers
from glasshost.testing.helpers import launches_for, thinned
from glasshost.testing.tiers import check_random_program, generated_with


@pytest.mark.parametrize("seed", thinned(range(24), 24))
def test_random_programs_give_the_same_bits_in_every_tier(metal, seed):
    check_random_program(seed, metal, "apple", largest_side=6, steps=8)


def test_a_product_of_sixteen_gathered_arguments_keeps_within_metals_buffers():
    product = gh.fuse(lambda *rows: np.stack(rows[:8]) @ np.stack(rows[8:]).T, ndim=1)
    op = product.op(*[gh.Take(gh.spec((9, 2)), gh.spec((99,), "int32"))] * 16)
    assert all(len(x.addresses) <= 30 for x in launches_for(op, "applegpu_g15s", "apple"))


def test_a_function_in_several_kernels_takes_lazy_arrays(metal):
    cubed = gh.fuse(lambda a, dt: (a @ a @ a * dt, a[0] > 0), ndim=(2, 0))
    a = np.random.default_rng(0).integers(-4, 5, (37, 3, 3)).astype("float32")
    with generated_with(tiers, _MOST_WORK=30):
        op = cubed.op(mx.array(a).swapaxes(1, 2) + 1, 0.5)
        assert gh.explain(op).details["kernels"] > 1
        product, is_positive = gh.run(op)
    a = a.swapaxes(1, 2) + 1
    np.testing.assert_array_equal(np.array(product), a @ a @ a / 2)
    np.testing.assert_array_equal(np.array(is_positive), a[:, 0] > 0)
