"""What clang makes of the kernels, for every architecture."""

import re
import struct
import subprocess

import pytest

import glasshost as gh
from glass_amd.architectures import typical_target
from glass_amd.compiler import compile_kernel
from glass_amd.device import HipDevice
from glasshost.testing.helpers import (
    distinct_launches,
    launches_for,
    paged_spec,
    thinned,
    typical_attention,
    typical_family,
    typical_ops,
    typical_tiny_sides,
)
from glasshost.testing.native_build import find_clang
from glasshost.testing.quantized import typical_quantized
from glasshost.testing.tiers import typical_linalg

INSTRUCTIONS = {
    "gfx90a": "v_mfma_f32_16x16x16",
    "gfx942": "v_mfma_f32_16x16x16",
    "gfx950": "v_mfma_f32_16x16x32",
    "gfx1250": "v_wmma_f32_16x16x32",
    "gfx1100": None,
}
DENSE_PIPE = "amd.attention_gfx942_dense_pipe"
SIZES = {"address": "P", "int32": "i", "int64": "q", "float32": "f", "float64": "d"}


@pytest.fixture
def inspect(mi300, tmp_path):
    """A launch's metadata and its disassembly. The mock is there for its hiprtc."""

    def run(launch, arch):
        file = tmp_path / f"{abs(hash(launch.kernel))}.hsaco"
        file.write_bytes(compile_kernel(launch.kernel, arch))
        notes, listing = (
            subprocess.check_output([f"llvm-{tool}-{find_clang()[1]}", flag, file], text=True)
            for tool, flag in (("readelf", "--notes"), ("objdump", "-d"))
        )
        return {key: int(value) for key, value in re.findall(r"\.(\w+): +(\d+)\n", notes)}, listing

    return run


def assert_sound(inspect, launches, arch):
    """Matrix instructions where they belong, no spills, and what the launch assumes."""
    target = typical_target(arch)
    for launch in launches:
        facts, listing = inspect(launch, arch)
        source = launch.kernel.source
        assert facts["vgpr_spill_count"] == facts["private_segment_fixed_size"] == 0, source
        assert facts["group_segment_fixed_size"] + launch.shared_memory <= target.shared_memory
        assert (facts["wavefront_size"], facts["max_flat_workgroup_size"]) == (
            target.warp_size,
            launch.threads,
        )
        assert facts["kernarg_segment_size"] == struct.calcsize(
            "".join(SIZES[x.type] for x in launch.arguments)
        )
        multiplies_halves = re.search(r"using In = (half|bfloat)", source) and re.search(
            "gemm|attention|dense_pipe", launch.kernel.entry
        )
        expected = {INSTRUCTIONS[arch]} if multiplies_halves and INSTRUCTIONS[arch] else set()
        assert set(re.findall(r"v_(?:mfma|wmma)_f32_\d+x\d+x\d+", listing)) == expected


@pytest.mark.parametrize("arch", INSTRUCTIONS)
def test_dense_products_and_attention(inspect, arch):
    launches = distinct_launches([*typical_ops("amd"), *typical_attention("amd")], arch)
    if arch != "gfx942":  # The other four share the kernels out.
        launches = thinned(launches, 4, [x for x in INSTRUCTIONS if x != "gfx942"].index(arch))
    assert_sound(inspect, launches, arch)


@pytest.mark.parametrize("arch", ["gfx942", "gfx950"])
def test_attentions_cohorts(inspect, arch):
    ops = [(paged_spec(8, 1, 4096, head_size=256), "amd.attention_d256_decode")]
    if arch == "gfx942":
        ops += [(paged_spec(400, n, 4096, dtype="float16"), DENSE_PIPE) for n in (1, 4096)]
    assert_sound(inspect, distinct_launches(ops, arch), arch)


def test_attention_that_widens_its_values_on_the_simt_path(inspect):
    sizes = (4096, 128), (4096, 256), (1, 256)
    ops = [(paged_spec(8, queries, 4096, head_size=size), "amd") for queries, size in sizes]
    assert_sound(inspect, distinct_launches(ops, "gfx1100"), "gfx1100")


@pytest.mark.parametrize("arch", INSTRUCTIONS)
def test_the_gemm_family(inspect, arch):
    launches = distinct_launches(typical_family("amd"), arch)
    if INSTRUCTIONS[arch]:
        grouped = (x.kernel.source for x in launches if x.kernel.entry == "grouped_gemm")
        # With 32 lanes, gfx1250 lacks the registers for the tallest tiles.
        heights = {"64"} if arch == "gfx1250" else {"16", "128"}
        assert {re.search(r"BM = (\d+)", source)[1] for source in grouped} >= heights
    else:
        launches = thinned(launches, 4)
    assert_sound(inspect, launches, arch)


def mx_spec(lines, format):
    codes = gh.spec((lines, 4096 // (2 if format == "e2m1" else 1)), "uint8")
    return codes, gh.spec((lines, 4096 // 32), "uint8")


@pytest.mark.parametrize(
    ("tile", "a_format", "b_format", "selectors"),
    [
        ("128x128", "e4m3", "e4m3", set()),
        ("64x64", "e5m2", "e4m3", {"blgp:1"}),
        ("16x64", "e4m3", "e2m1", {"cbsz:4"}),
    ],
)
def test_the_scaled_instruction_spills_and_lds(inspect, tile, a_format, b_format, selectors):
    a = gh.Dequantize(*mx_spec(4000, a_format), a_format)
    b = gh.Dequantize(*(x.mT for x in mx_spec(4000, b_format)), b_format)
    (launch,) = launches_for(gh.Gemm(a, b), "gfx950", f"amd.tiled:tile={tile}x256raw")
    facts, listing = inspect(launch, "gfx950")
    assert set(re.findall(r"v_mfma\w+", listing)) == {"v_mfma_scale_f32_16x16x128_f8f6f4"}
    # The formats of the instruction's A, which is our b, and of its B. E4M3 is the default.
    assert set(re.findall(r"(?:cbsz|blgp):\d", listing)) == selectors
    assert facts["vgpr_spill_count"] == facts["private_segment_fixed_size"] == 0
    assert facts["group_segment_fixed_size"] + launch.shared_memory <= 160 * 1024


@pytest.mark.parametrize(
    ("arch", "instruction"),
    [
        ("gfx942", "v_mfma_f32_16x16x32_fp8_fp8"),
        ("gfx950", "v_mfma_scale_f32_16x16x128_f8f6f4"),
        ("gfx1250", "v_wmma_f32_16x16x64_fp8_fp8"),
    ],
)
def test_block_fp8_runs_on_fp8_units(inspect, arch, instruction):
    def factor(rows, height):
        return gh.spec((rows, 4096), "float8_e4m3fn"), gh.spec((rows // height, 32))

    b = gh.Dequantize(*(x.mT for x in factor(14336, 128)), block=(128, 128))
    for m in thinned([1, 32, 64, 4000], 4):
        op = gh.Gemm(gh.Dequantize(*factor(m, 1), block=(1, 128)), b, out_dtype="bfloat16")
        with gh.options(precision="fast"):
            (launch,) = launches_for(op, arch, "amd")
        facts, listing = inspect(launch, arch)
        assert set(re.findall(r"v_(?:mfma|wmma)\w+", listing)) == {instruction}
        assert facts["vgpr_spill_count"] == facts["private_segment_fixed_size"] == 0
        assert launch.shared_memory <= typical_target(arch).shared_memory


@pytest.mark.parametrize("arch", INSTRUCTIONS)
def test_quantised_weights(inspect, arch):
    launches = distinct_launches(typical_quantized("amd"), arch)
    assert_sound(inspect, thinned(launches, 19 if arch == "gfx942" else 57, len(arch)), arch)


def test_a_real_card_never_gets_a_mocks_quick_code_object(mi300):
    a = gh.spec((1000, 6, 6))
    (launch,) = launches_for(gh.Gemm(a, a), "gfx942", "amd.simt")
    quick, optimised = mi300.compile(launch.kernel), HipDevice.compile(mi300, launch.kernel)
    assert optimised == compile_kernel(launch.kernel, "gfx942:sramecc+:xnack-") != quick


def test_the_loads_of_the_next_tile_overlap_the_multiplies(inspect):
    a = gh.spec((4096, 4096), "float16")
    (launch,) = launches_for(gh.Gemm(a, a.mT), "gfx942", "amd.tiled")
    listing = inspect(launch, "gfx942")[1]
    last_load = listing.rindex("global_load", 0, listing.index("v_mfma"))
    in_flight = listing[last_load : listing.index("vmcnt", last_load)]
    assert in_flight.count("v_mfma") >= listing.count("v_mfma") / 2


def test_dense_pipe_has_keys_and_values_in_flight_during_every_multiply(inspect):
    (launch,) = launches_for(paged_spec(400, 4096, 4096, dtype="float16"), "gfx942", DENSE_PIPE)
    listing = inspect(launch, "gfx942")[1]
    events = re.findall(r"global_load_dwordx4|v_mfma|vmcnt|s_barrier", listing)
    first, last = events.index("v_mfma"), len(events) - events[::-1].index("v_mfma")
    assert events[first - 4 : first] == ["global_load_dwordx4"] * 4
    assert set(events[first:last]) == {"v_mfma"}


@pytest.mark.parametrize("arch", ["gfx90a", "gfx942", "gfx1100"])
def test_linear_algebra(inspect, arch):
    launches = distinct_launches(typical_linalg("amd"), arch)
    assert_sound(inspect, thinned(launches, 6, list(INSTRUCTIONS).index(arch)), arch)


def test_products_with_tiny_sides(inspect):
    assert_sound(inspect, distinct_launches(typical_tiny_sides("amd"), "gfx942"), "gfx942")
