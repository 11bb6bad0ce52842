"""The launches that route the pairs, apply the gate and add up each token's results."""

from glasshost.arrays.layout import common_power_of_two
from glasshost.core.kernel import Constant, Launch, Value
from glasshost.kit import arguments as pack
from glasshost.kit.sizes import VECTOR_BYTES, ceil_div, run_of
from glasshost.kit.source import TYPES, Config, Dialect, Enumerator
from glasshost.kit.structs import Fields, Struct
from glasshost.ops.moe.activation import CLAMPED_SWIGLU
from glasshost.ops.moe.problem import MoeProblem
from glasshost.ops.moe.products import OFFSETS, ROWS, SUMS
from glasshost.records import replace

# Scratch: the token of each place in the order of the experts, and the place of each pair.
TOKENS, PLACES = "tokens", "places"
THREADS = 128
_SORT_THREADS, _SORT_BATCH = 512, 8
# A `Divisor` takes no larger numbers.
_MOST_PAIRS = 2**30 - _SORT_THREADS * _SORT_BATCH


def routing_refusal(p: MoeProblem) -> str | None:
    if max(p.pairs, p.experts) > _MOST_PAIRS:
        return "has too many pairs or experts to count in 32 bits"
    return None


def expert_ids(p: MoeProblem) -> Struct:
    fields: Fields = {
        "indices": pack.indices(p.layouts["ids"]),
        **pack.int64s(experts=p.experts, top_k=p.top_k, pairs=p.pairs),
        "by_top_k": pack.divisor(max(p.top_k, 1)),
    }
    return Struct("ExpertIds", fields, header="expert_ids.h")


def gate_config(p: MoeProblem) -> Config:
    is_swiglu = p.activation == CLAMPED_SWIGLU
    return {
        "has_gate": p.gate is not None,
        "is_clamped_swiglu": is_swiglu,
        "kActivation": Enumerator(f"Activation::{(not is_swiglu and p.activation) or 'none'}"),
    }


def gate_scalars(p: MoeProblem) -> Struct:
    alpha, low, high = (Value(name, p.sum_dtype) for name in ("alpha", "low", "high"))
    fields: Fields = {"alpha": alpha, "beta": Constant(0.0, p.sum_dtype), "low": low, "high": high}
    return Struct(f"Scalars<{TYPES[p.sum_dtype]}>", fields, header="batch.h")


def sort(dialect: Dialect, p: MoeProblem) -> Launch:
    written = OFFSETS, TOKENS, PLACES
    return dialect.launch(
        f"{__package__}:moe_sort",
        {},
        Struct("KernelArrays", {"ids": pack.reads("ids"), **{x: pack.writes(x) for x in written}}),
        Struct("KernelParams", {"ids": expert_ids(p)}),
        blocks=p.experts + 1,
        threads=_SORT_THREADS,
        shared_memory=8 * _SORT_THREADS,
        outputs=written,
    )


def gather(dialect: Dialect, p: MoeProblem) -> Launch:
    config, arrays, params = _token_copy(p)
    launch = dialect.launch(
        f"{__package__}:moe_gather",
        config,
        Struct("KernelArrays", {TOKENS: pack.reads(TOKENS), **arrays}),
        Struct("KernelParams", params),
        blocks=p.pairs,
        threads=THREADS,
    )
    return replace(launch, starts_early=True)


def rank(dialect: Dialect, p: MoeProblem) -> Launch:
    """For no more pairs than `THREADS`."""
    config, arrays, params = _token_copy(p)
    maps = {name: pack.writes(name) for name in (OFFSETS, PLACES)}
    return dialect.launch(
        f"{__package__}:moe_rank",
        config,
        Struct("KernelArrays", {"ids": pack.reads("ids"), **arrays, **maps}),
        Struct("KernelParams", {**params, "ids": expert_ids(p)}),
        blocks=p.pairs + ceil_div(p.experts + 1, THREADS),
        threads=THREADS,
        shared_memory=4 * THREADS,
        outputs=(ROWS, *maps),
    )


def _token_copy(p: MoeProblem) -> tuple[Config, Fields, Fields]:
    """What token_row.h needs."""
    return (
        {"In": TYPES[p.dtype], "kRun": _row_run(p, "x")},
        {"x": pack.reads("x", p.dtype), ROWS: pack.writes(ROWS)},
        {"x": pack.strides(p.matrices("x"), 0), "hidden": Constant(p.hidden)},
    )


def activate(dialect: Dialect, p: MoeProblem) -> Launch:
    run = common_power_of_two(_sums_run(p), p.intermediate)
    across = ceil_div(p.intermediate, run * THREADS)
    sizes = pack.int64s(intermediate=p.intermediate, blocks_across=across)
    launch = dialect.launch(
        f"{__package__}:moe_activate",
        {
            "In": TYPES[p.dtype],
            "Real": TYPES[p.sum_dtype],
            "kRun": run,
            "is_interleaved": p.gate == "interleaved",
            **gate_config(p),
        },
        Struct("KernelArrays", {SUMS: pack.reads(SUMS), ROWS: pack.writes(ROWS)}),
        Struct("KernelParams", {**sizes, "scalars": gate_scalars(p)}),
        blocks=p.pairs * across,
        threads=THREADS,
    )
    return replace(launch, starts_early=True)


def weighted_sum(
    dialect: Dialect, p: MoeProblem, permuted: tuple[str, int] | None = None
) -> Launch:
    """For sums whose columns are `permuted`: the kernel that knows how, and the length of a row."""
    kernel, width = permuted or (f"{__package__}:moe_sum", p.hidden)
    run = _sums_run(p) if permuted else min(_sums_run(p), _row_run(p, "out"))
    across = ceil_div(width, run * THREADS)
    arrays: Fields = {
        "ids": pack.reads("ids"),
        "weights": pack.reads("weights", p.layouts["weights"].dtype),
        **{name: pack.reads(name) for name in (PLACES, SUMS)},
        "out": pack.writes("out", p.result.dtype),
    }
    params: Fields = {
        "ids": expert_ids(p),
        **{name: pack.strides(p.matrices(name), 0) for name in ("weights", "out")},
        **pack.int64s(hidden=p.hidden, width=width, blocks_across=across),
        "error": pack.errors(p.op, kBadId="ids"),
    }
    launch = dialect.launch(
        kernel,
        {"Real": TYPES[p.sum_dtype], "Out": TYPES[p.result.dtype], "kRun": run},
        Struct("KernelArrays", arrays),
        Struct("KernelParams", params),
        blocks=p.tokens * across,
        threads=THREADS,
    )
    return replace(launch, starts_early=True)


def _row_run(p: MoeProblem, name: str) -> int:
    x = p.matrices(name)
    return 1 if x.column_major else run_of(x)


def _sums_run(p: MoeProblem) -> int:
    return VECTOR_BYTES // (8 if p.sum_dtype == "float64" else 4)
