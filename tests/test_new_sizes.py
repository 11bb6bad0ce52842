"""What dispatch keeps from one size to the next must never change what a later size gets."""

import re
import struct
import sys
from dataclasses import replace
from functools import partial
from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import glasshost as gh
from glass_nvidia.architectures import CUDA, typical_target
from glass_nvidia.gemm.cublaslt import CublasLt, cublaslt_copies
from glasshost.core.environment import variable
from glasshost.core.frame import Frame
from glasshost.core.kernel import ArgumentBlock, Constant, Kernel, Launch, Stride, Value
from glasshost.dispatch.operands import Operands
from glasshost.kit.source import Enumerator, Type
from glasshost.kit.structs import Struct
from glasshost.ops.gemm.kernels.library_gemm import most_scratch
from glasshost.plugin import GEMM_FEATURES, Candidate, Declined, Plugin, Recipe, hookimpl
from glasshost.testing.helpers import launches_for

A = np.ones((2, 2), np.float32)
CODES = {"address": "P", "int32": "i", "int64": "q", "float32": "f", "float64": "d"}
KEEPERS = re.compile(r"glasshost\.(kit|core\.kernel|dispatch\.lookup|ops\.(gemm|attention))")


def forget_what_is_kept():
    for module in (x for name, x in [*sys.modules.items()] if KEEPERS.search(name)):
        for x in vars(module).values():
            if hasattr(x, "cache_clear") and x.__module__ == module.__name__:
                x.cache_clear()


def linear(m, **more):
    return gh.Gemm(gh.spec((m, 1024), "float16"), gh.spec((1024, 1024), "float16").mT, **more)


def squares(batch, n=6):
    return gh.Gemm(gh.spec((batch, n, n)), gh.spec((batch, n, n)))


def paged(tokens, requests=None, head_size=128, cache="float16", **more):
    requests, pages = requests or tokens, gh.spec((64, 16, 2, head_size), cache)
    return gh.PagedAttention(
        gh.spec((tokens, 8, head_size), "float16"),
        pages,
        pages,
        cu_seqlens_q=gh.spec((requests + 1,), "int32"),
        kv_lens=gh.spec((requests,), "int32"),
        block_table=gh.spec((requests, 256), "int32"),
        **more,
    )


@pytest.mark.parametrize(
    ("op_of", "candidate"),
    [
        (linear, "nvidia.tiled"),
        (lambda m: linear(m, activation="silu"), "nvidia.cublaslt"),
        (squares, None),
        (lambda m: gh.Gemm(gh.spec((m, 8)), gh.spec((8, 8))), "nvidia.simt"),
        (lambda n: gh.Gemm(gh.spec((3, n, 6, 6)), gh.spec((n, 6, 6))), "nvidia.simt"),
        (paged, None),
        (partial(paged, requests=1), None),
        (lambda batch: gh.Cholesky(gh.spec((batch, 6, 6))), None),
    ],
)
def test_a_size_gets_the_same_launches_after_others_as_it_does_first(op_of, candidate):
    sizes = (1, 2, 63, 64, 65, 128, 4096, 100_001)
    in_turn = [launches_for(op_of(size), "sm_90", candidate) for size in sizes]
    for size, launches in zip(sizes, in_turn, strict=True):
        forget_what_is_kept()
        assert launches
        assert launches == launches_for(op_of(size), "sm_90", candidate)


def test_options_settings_and_targets_get_the_same_launches_after_others_as_they_do_first():
    wide = gh.spec((500, 32, 32), "float16")
    cases = [(gh.Gemm(wide, wide), f"nvidia.simt{x}") for x in ("", ":tier=warp", ":tier=block")]
    kinds = ({}, {"head_size": 256}, {"cache": "float8_e4m3fn"}, {"softcap": 9.0})
    cases += [(paged(9, **x), "nvidia.attention_unified_2d:path=2d") for x in kinds]

    def launches(case, arch, is_invariant):
        with gh.options(batch_invariant=is_invariant):
            return launches_for(case[0], arch, case[1])

    every = [*product(cases, ("sm_75", "sm_90"), (False, True))]
    for each, in_turn in zip(every, [launches(*x) for x in every], strict=True):
        forget_what_is_kept()
        assert in_turn
        assert in_turn == launches(*each)


@given(st.data())
def test_the_librarys_copies_and_scratch_are_foretold_without_its_recipe(data):
    def draw(*choices):
        return data.draw(st.sampled_from(choices))

    def matrices(rows, columns):
        plain = gh.spec((*batch, rows, columns), dtype)
        spread = replace(plain, strides=tuple(2 * x for x in plain.strides))
        turned = gh.spec((*batch, columns, rows), dtype).mT
        return draw(plain, plain, turned, spread, replace(plain, alignment=plain.itemsize))

    m, n, k = (draw(1, 7, 129, 2048, 2049) for _ in range(3))
    batch, dtype = draw((), (3,)), draw("bfloat16", "float32", "float64")
    bias = gh.spec((n,), dtype)
    more = {"bias": draw(None, bias, replace(bias, alignment=8)), "out": matrices(m, n)}
    op = gh.Gemm(matrices(m, k), matrices(k, n), activation=draw(None, None, "silu"), **more)
    problem, target = Operands(op, allow_specs=True).problem, typical_target(draw("sm_75", "sm_90"))
    recipe = CublasLt().recipe(problem, target, {})
    assert cublaslt_copies(problem, target) == bool(recipe.copies)
    assert most_scratch(problem) >= sum(recipe.scratch.values())


def test_a_struct_that_holds_other_numbers_is_the_one_that_they_would_make():
    def made(*numbers):
        return Struct("S", {"a": Constant(numbers[0], "int32"), "b": [Constant(numbers[1])]})

    assert vars(made(1, 2).holding(3, 4)) == vars(made(3, 4))
    with pytest.raises(ValueError, match="zip"):
        made(1, 2).holding(3)


def test_equal_values_of_other_types_give_other_source():
    members = (1, True, Type("A::b"), Enumerator("A::b"))
    configs = [{"x": x} for x in members] + [{"Inner": {"x": x}} for x in members]
    assert len({CUDA.kernel("gemv", config).source for config in configs}) == len(configs)
    for wrong in ("A::b", 1.0, [1]):
        with pytest.raises(TypeError, match="x: a kernel cannot be configured"):
            CUDA.kernel("gemv", {"Inner": {"x": wrong}})


@given(st.lists(st.tuples(st.sampled_from([Constant, Stride, Value]), st.sampled_from([*CODES]))))
def test_arguments_are_packed_as_one_c_struct(kinds):
    for first in (1, 1000):
        numbers, listed = range(first, first + len(kinds)), []
        for place, (kind, name) in enumerate(kinds):
            number = numbers[place]
            fields = {Constant: (number, name), Stride: ("a", number), Value: (str(place), name)}
            listed.append(kind(*fields[kind]))
        block = ArgumentBlock(listed, SimpleNamespace(index=int))
        packed = struct.pack(block.format, *block.pick((*numbers, *block.constants)))
        assert packed == struct.pack("".join(CODES[x.type] for x in listed), *numbers)


def test_one_launch_finds_its_arguments_in_each_frame():
    launch = Launch(Kernel("k", ""), 1, 1, (Value("a"), Value("scratch")))
    device = SimpleNamespace(launcher=lambda launch, block: block.pick)
    for operands, scratch in (("ab", ""), ("ba", ""), ("ab", "x"), ("ab", "")):
        frame = Frame(SimpleNamespace(operands=operands, scalars=()), capturing=False)
        for name in (*scratch, "scratch"):
            frame.reserve(name, 4)
        assert launch.prepare(device, frame)((*operands, *scratch, "scratch")) == ("a", "scratch")


def test_each_batch_gets_its_own_nearest_row_and_an_edit_counts_at_once(table, write_rows):
    def row(winner, batch, covered):
        sizes = {"m": 6, "n": 6, "k": 6, "batch": batch}
        return {"winner": winner, "sizes": sizes, "covers": {"batch": covered}}

    def winners():
        ops = (squares(10), squares(900), squares(5000), squares(10, n=7))
        return [gh.explain(op, arch="sm_80").candidate.removeprefix("nvidia.") for op in ops]

    rows = row("nvidia.tiled", 8, [2, 2000]), row("nvidia.cublaslt", 1000, [2, 2000])
    write_rows(table, squares(8), *rows)
    assert winners() == ["tiled", "cublaslt", "simt", "simt"]
    write_rows(table, squares(8), row("nvidia.tiled", 8, [500, None]))
    assert winners() == ["simt", "tiled", "tiled", "simt"]


def test_a_row_covers_its_limits_and_no_more_in_whatever_order_sizes_come(table, write_rows):
    sizes = {"m": 6, "n": 6, "k": 6, "batch": 50}
    ranged = {"winner": "nvidia.tiled", "sizes": sizes, "covers": {"batch": [10, 99]}}
    write_rows(
        table, squares(8), ranged, {"winner": "nvidia.tiled", "sizes": sizes | {"batch": 200}}
    )
    for batch in (9, 10, 99, 100, 199, 200, 201, 100, 99, 9):
        source = gh.explain(squares(batch), arch="sm_80").source
        assert (source == "local table") == (10 <= batch <= 99 or batch == 200)


class Signing(Candidate):
    """Its recipe fills the result with `mark`, or without one declines."""

    name, platform, ops, features = "t.signing", "cpu", frozenset({"gemm"}), GEMM_FEATURES

    def __init__(self, mark, fallback=None):
        self.mark, self.fallback = mark, fallback

    def priority(self, problem, target):
        return 1

    def recipe(self, problem, target, settings):
        def prepare(device, frame):
            if self.mark is None:
                raise Declined("no algorithm")
            out = frame.index("out")
            return lambda values, stream: problem.result.view(values[out]).fill(self.mark)

        recipe = Recipe(self.name, problem, (SimpleNamespace(prepare=prepare),))
        return replace(recipe, fallback=self.fallback and self.fallback(problem))


def signed(problem):
    return Signing(20).recipe(problem, None, {})


def decline():
    raise Declined("nor this")


@pytest.mark.parametrize(
    ("mark", "fallback", "expected"),
    [
        (10, lambda problem: lambda: pytest.fail("it was made for nothing"), 10),
        (None, lambda problem: lambda: signed(problem), 20),
        (None, signed, 20),
        (None, lambda problem: decline, 2),
    ],
    ids=["not needed", "a function", "a recipe", "making it declines"],
)
def test_a_fallback_is_made_when_a_step_declines(install, mark, fallback, expected):
    install(Plugin([Signing(mark, fallback)], interface_version=1))
    assert gh.run(gh.Gemm(A, A))[0, 0] == expected


def test_a_plugins_own_hook_cannot_offer_a_feature_that_its_candidate_lacks(install):
    class Eager(Plugin):
        @hookimpl
        def supports(self, problem, target):
            return {Signing.name: 1}

    op, candidate = gh.Gemm(A, A, bias=A[0]), Signing(10)
    candidate.features = frozenset({"float32"})
    gh.run(op)
    install(Eager([candidate], interface_version=1))
    assert (gh.run(gh.Gemm(A, A))[0, 0], gh.run(op)[0, 0]) == (10, 3)


def test_a_variable_is_read_anew_each_time(monkeypatch):
    assert variable("GLASSHOST_UNUSED") is None
    for value in ("é", ""):
        monkeypatch.setenv("GLASSHOST_UNUSED", value)
        assert variable("GLASSHOST_UNUSED") == value
