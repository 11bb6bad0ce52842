"""The survey's expert layers."""

from functools import partial
from random import Random

from glasshost.bench.models import MIXTURES, Model
from glasshost.bench.survey import Kinds, Workload, log_uniform
from glasshost.bench.timing import BenchContext
from glasshost.ops.moe.bench import BARS, layer, peers_of, shrunk, with_weights
from glasshost.ops.quantize.bench_weights import bar_between, checkpoints_of

_MODELS = (*MIXTURES, Model("DeepSeek-V2-Lite", 2048, 1408, 16, 16, 128, 102400, 64, 6))
# Limits on one shape, which keep its memory and its time small.
_MOST_MULTIPLIES, _MOST_WEIGHTS = 1 << 39, 3 << 29


def _layer(bits: int, bench: BenchContext, random: Random) -> Workload:
    """The peer has the same weights in bfloat16. A device holds a share of many experts."""
    model = random.choice(_MODELS)
    each = 3 * model.hidden * model.feed_forward
    while model.experts * each > _MOST_WEIGHTS:
        model = model._replace(experts=model.experts // 2)
    tokens = log_uniform(random, 1, min(8192, _MOST_MULTIPLIES // (each * model.experts_per_token)))
    op = plain = layer(bench, shrunk(bench, model), *bench.sides(tokens, unit=1))
    if (form := random.choice(checkpoints_of(bits) or ["bf16"])) != "bf16":
        op = with_weights(bench, plain, form)
    title = f"{model.name}, {form}, {tokens} tokens in {model.experts} experts"
    must = bar_between({rows: bars[0] for rows, bars in BARS.items()}, tokens)
    return Workload(title, op, peers_of(bench, plain), must=must)


def kinds() -> Kinds:
    return {
        "expert layer": partial(_layer, 16),
        **{f"expert layer with {x}-bit weights": partial(_layer, x) for x in (4, 8)},
    }
