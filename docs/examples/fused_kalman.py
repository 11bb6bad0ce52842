"""The Kalman covariance prediction, P = F P F' + Q, as one kernel. It needs CuPy and a card.

A plan of two products moves seven matrices for each filter, and this kernel moves four.
"""

import argparse
import statistics
from collections.abc import Callable
from pathlib import Path

import glass_nvidia
import glasshost as gh

STATES, FILTERS_PER_BLOCK = 6, 64


def kernel_source() -> tuple[str, tuple[str, ...]]:
    """And its compiler options."""
    matrix = gh.spec((STATES, STATES))
    products = {
        "multiply": gh.Gemm(matrix, matrix),
        "multiply_by_transposed": gh.Gemm(matrix, matrix.mT, c=matrix),
    }
    parts = []
    for name, op in products.items():
        function = glass_nvidia.device_function(op, scope="thread")
        parts += [function.source, f"#define {name} {function.name}"]
    kernel = Path(__file__).with_suffix(".cu").read_text(encoding="utf-8")
    return "\n".join([*parts, kernel]), function.options


def main() -> None:
    import cupy

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--filters", type=int, default=2_000_000)
    filters = parser.parse_args().filters

    random, shape = cupy.random.default_rng(0), (filters, STATES, STATES)
    f, p, q = (random.standard_normal(shape, cupy.float32) / STATES for _ in range(3))
    planned_p, half_way = p.copy(), cupy.empty_like(p)
    planned = gh.plan(
        gh.Gemm(f, planned_p, out=half_way),
        gh.Gemm(half_way, f.swapaxes(1, 2), c=q, out=planned_p),
    )
    source, options = kernel_source()
    kernel = cupy.RawKernel(source, "predict", options=options)

    def fused() -> None:
        blocks = -(-filters // FILTERS_PER_BLOCK)
        kernel((blocks,), (FILTERS_PER_BLOCK,), (f, p, q, cupy.int64(filters)))

    def milliseconds(step: Callable[[], object]) -> Callable[[], float]:
        start, end = cupy.cuda.Event(), cupy.cuda.Event()
        start.record()
        step()
        end.record()
        return lambda: float(cupy.cuda.get_elapsed_time(start, end))

    turns = [(milliseconds(planned), milliseconds(fused)) for _ in range(25)]
    cupy.testing.assert_allclose(p, planned_p, rtol=1e-5, atol=1e-6)
    slow, fast = (statistics.median(x() for x in each) for each in zip(*turns, strict=True))
    print(f"{filters} filters: a plan takes {slow:.3f} ms a step, and one kernel {fast:.3f} ms")
    print(f"that is {slow / fast:.2f} times as fast, with the same results")


if __name__ == "__main__":
    main()
