"""The attention dispatcher, on pinned architectures. Nothing is compiled."""

import pytest

import glasshost as gh
from glass_amd.architectures import typical_target
from glasshost.dispatch.operands import Operands
from glasshost.testing.helpers import launches_for, paged_spec

PIPE, D256 = "amd.attention_gfx942_dense_pipe", "amd.attention_d256_decode"
WHOLE, SPLIT = "amd.attention_unified_2d", "amd.attention_unified_3d"
PER_HEAD = gh.spec((32,))
GFX942 = typical_target("gfx942")


def prefill(q_len=1024, kv_len=4096, batch=4, **rest):
    return paged_spec(batch, q_len, kv_len, **{"dtype": "float16", **rest})


def decode(q_len=1, kv_len=4096, batch=4, **rest):
    return paged_spec(batch, q_len, kv_len, **{"head_size": 256, **rest})


@pytest.mark.parametrize(
    ("op", "name", "priority", "algorithm", "spec_id", "identity"),
    [
        (prefill(), PIPE, 5, "dense_pipe", "gfx942_dense_pipe", ("2d", 128, 16)),
        (decode(page_size=64), D256, 5, "d256_decode", "d256_decode", ("3d", 256, 64)),
        (prefill(head_size=80), WHOLE, 10, "unified_2d", "unified_2d", ("2d", 80, 16)),
        (decode(page_size=7), SPLIT, 10, "unified_3d", "unified_3d", ("3d", 256, 7)),
    ],
)
def test_each_is_registered_with_its_tags(op, name, priority, algorithm, spec_id, identity):
    explanation = gh.explain(op, arch="gfx942")
    assert explanation.candidate == name
    assert explanation.details == {
        "path": identity[0],
        "algorithm": algorithm,
        "spec_id": spec_id,
        "identity": identity,
    }
    (candidate,) = (x for x in gh.candidates() if x.name == name)
    assert candidate.priority(Operands(op, allow_specs=True).problem, GFX942) == priority


@pytest.mark.parametrize(
    ("op", "name", "generic"), [(prefill(), PIPE, WHOLE), (decode(), D256, SPLIT)]
)
def test_a_specialised_candidate_outranks_the_generic_and_is_another_kernel(op, name, generic):
    assert gh.explain(op, arch="gfx942").outranked == [generic]
    own, other = ({x.kernel for x in launches_for(op, "gfx942", y)} for y in (name, generic))
    assert own - other


@pytest.mark.parametrize(
    ("arch", "for_prefill", "for_decode"),
    [
        ("gfx90a", WHOLE, SPLIT),
        ("gfx942", PIPE, D256),
        ("gfx950", WHOLE, D256),
        ("gfx1250", WHOLE, SPLIT),
    ],
)
def test_routing(arch, for_prefill, for_decode):
    assert gh.explain(prefill(), arch=arch).candidate == for_prefill
    assert gh.explain(decode(), arch=arch).candidate == for_decode


# Each problem also fails every later gate that it can, so the reason shows their order.
LATER = {"kv_len": 600, "q_len": 2, "batch": 1}
SHORT = {"kv_len": 512, "sinks": PER_HEAD}


@pytest.mark.parametrize(
    ("arch", "op", "selector", "reason"),
    [
        ("gfx950", prefill(dtype="bfloat16", page_size=8), f"{PIPE}:spec_id=x", "not on gfx950"),
        ("gfx942", prefill(dtype="bfloat16", page_size=8), f"{PIPE}:spec_id=x", "not bfloat16"),
        ("gfx942", prefill(page_size=8, **LATER), f"{PIPE}:spec_id=x", "spec_id=gfx942_dense"),
        ("gfx942", prefill(page_size=8, **LATER), f"{PIPE}:algorithm=x", "algorithm=dense_pipe"),
        ("gfx942", prefill(page_size=8, **LATER), PIPE, "pages of 16, 32 or 64"),
        ("gfx942", prefill(head_size=96, **LATER), PIPE, "heads of 64, 128 or 256"),
        ("gfx942", prefill(alibi_slopes=PER_HEAD, **LATER), PIPE, "does not handle alibi"),
        ("gfx942", prefill(**LATER), PIPE, "cohort"),
        ("gfx942", prefill(q_len=768), PIPE, "cohort"),
        ("gfx942", prefill(head_size=256), PIPE, "cohort"),
        ("gfx942", prefill(window=9), PIPE, "cohort"),
        ("gfx942", prefill(softcap=9), PIPE, "cohort"),
        ("gfx942", prefill(sinks=PER_HEAD), PIPE, "cohort"),
        ("gfx942", prefill(cache_dtype="float8_e4m3fnuz"), PIPE, "cohort"),
        ("gfx942", prefill(q_len=1), PIPE, "this problem is on the 3d path"),
        ("gfx90a", decode(dtype="float16", **SHORT), f"{D256}:spec_id=x", "not on gfx90a"),
        ("gfx950", decode(dtype="float16", **SHORT), f"{D256}:spec_id=x", "not float16"),
        ("gfx950", decode(page_size=8, **SHORT), f"{D256}:spec_id=x", "spec_id=d256_decode"),
        ("gfx950", decode(page_size=8, **SHORT), D256, "pages of 16, 32 or 64"),
        ("gfx950", decode(**SHORT), D256, "cohort"),
        ("gfx950", decode(q_len=2), D256, "cohort"),
        ("gfx950", decode(head_size=128), D256, "cohort"),
        ("gfx950", decode(kv_len=512), f"{D256}:algorithm=d256_decode", "on the 2d path"),
    ],
)
def test_each_gate_in_its_order(arch, op, selector, reason):
    explanation = gh.explain(op, arch=arch, candidate=selector)
    assert explanation.candidate is None
    assert reason in explanation.refused[selector.partition(":")[0]]


def test_a_requests_own_errors_come_before_every_gate():
    with pytest.raises(gh.OpError, match="k_cache: has 5 heads"):
        gh.explain(prefill(heads=(32, 5), dtype="bfloat16"), arch="gfx950", candidate=PIPE)


@pytest.mark.parametrize(
    ("op", "selector", "name"),
    [
        (prefill(q_len=769), None, PIPE),
        (prefill(q_len=1, kv_len=512, head_size=64), None, PIPE),
        (decode(), " AMD:algorithm= D256_Decode ", D256),
        (decode(), "amd:algorithm=auto,spec_id=auto", D256),
        (decode(), "amd:spec_id=unified_3d", SPLIT),
        (decode(), "amd:path=2d", WHOLE),
    ],
)
def test_the_cohorts_edges_and_selectors(op, selector, name):
    assert gh.explain(op, arch="gfx942", candidate=selector).candidate == name


# With 32 heads on 8, a batch of b decodes is (b // 4 + b) x 8 programs; the target is 4 x 304.
@pytest.mark.parametrize(
    ("op", "path"),
    [
        (decode(kv_len=512), "2d"),
        (decode(kv_len=513), "3d"),
        (decode(window=2048), "2d"),
        (decode(batch=122), "3d"),
        (decode(batch=123), "2d"),
        (prefill(batch=1, q_len=607), "3d"),
        (prefill(batch=1, q_len=608), "2d"),
        (decode(batch=608, heads=(71, 1)), "3d"),
        (decode(batch=609, heads=(71, 1)), "2d"),
    ],
)
def test_the_path_rule(op, path):
    assert gh.explain(op, arch="gfx942").details["path"] == path
