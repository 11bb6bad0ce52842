"""`<plugin>.tiled`: launches of fused_gemm.h, for any `Gemm` at any strides, with no copy."""

import math
from collections.abc import Callable, Mapping

from glasshost.kit.candidate import KitCandidate
from glasshost.kit.product import VECTOR_BYTES, ceil_div, launch, run_of
from glasshost.kit.small_gemm import MAX_SIDE
from glasshost.kit.source import TYPES, Atom, Config, Dialect, Type
from glasshost.kit.tiles import Tile, choose_tile
from glasshost.plugin import (
    GENERIC,
    GemmProblem,
    Matrices,
    Recipe,
    Target,
)

# The kernel counts along k in 32 bits, and runs a few tiles past the end.
_MAX_DEPTH = 2**31 - 2**12


class Tiled(KitCandidate[GemmProblem]):
    """It ranks just behind the vendor's library, or just ahead where `beats_library` says so."""

    short_name = "tiled"
    ops = frozenset({"gemm"})
    variants: tuple[str, ...] = ("units=plain",)

    def __init__(
        self, dialect: Dialect, beats_library: Callable[[GemmProblem, Target], bool] | None = None
    ) -> None:
        super().__init__(dialect)
        self._beats_library = beats_library

    def priority(self, problem: GemmProblem, target: Target) -> int | str:
        if problem.has_no_products:
            return "there is nothing to multiply"
        if problem.k > _MAX_DEPTH:
            return "k does not fit in 32 bits"
        ahead = self._beats_library and self._beats_library(problem, target)
        return GENERIC - 1 if ahead else GENERIC + 1

    def recipe(self, problem: GemmProblem, target: Target, settings: Mapping[str, str]) -> Recipe:
        p = problem.with_row_major_out()
        # With fewer rows the small kernel would run, and only the plain units give its bits.
        like_small = p.numerics.batch_invariant and max(problem.n, problem.k) <= MAX_SIDE
        plain = like_small or settings.get("units") == "plain"
        atom = None if plain else self.dialect.atom(target, p.dtype)
        tile = choose_tile(p, target, self.dialect, atom, settings.get("tile"))
        config: Config = {
            "BM": tile.m,
            "BN": tile.n,
            "BK": tile.k,
            "kStages": tile.stages,
            "Mma": _block_mma(tile, atom) if atom else _plain_mma(tile, p),
            "A": _loader(p.a, atom),
            "B": _loader(p.b.T, atom),
            "kOutRun": run_of(p.out),
            "has_batch": bool(p.batch),
            "align_M": p.m % tile.m == 0,
            "align_N": p.n % tile.n == 0,
            "align_K": p.k % tile.k == 0,
        }
        step = launch(
            self.dialect,
            "fused_gemm",
            p,
            config,
            blocks=p.count * ceil_div(p.m, tile.m) * ceil_div(p.n, tile.n),
            threads=tile.threads,
            shared_memory=tile.shared_memory,
        )
        details = {"algorithm": "fused", "units": "matrix" if atom else "plain"}
        knobs = {"tile": str(tile), "threads": tile.threads, "stages": tile.stages}
        return Recipe(self.name, problem, (step,), details=details, knobs=knobs)


def _loader(x: Matrices, atom: Atom | None) -> Config:
    return {
        "T": TYPES[x.dtype],
        "kColumnMajor": x.column_major,
        "kRun": run_of(x),
        # Plain units read across k one line at a time, which has no conflicts to begin with.
        "kSwizzled": bool(atom) or not x.column_major,
    }


def _block_mma(tile: Tile, atom: Atom) -> Type:
    atoms = f"{tile.part_m // atom.m}, {tile.part_n // atom.n}"
    return Type(f"BlockMma<{atom.type}, {tile.m}, {tile.n}, {atoms}>")


def _plain_mma(tile: Tile, p: GemmProblem) -> Type:
    shares = []
    for x, side, part in ((p.a, tile.m, tile.part_m), (p.b.T, tile.n, tile.part_n)):
        run = math.gcd(part, VECTOR_BYTES // x.itemsize) if x.column_major else 1
        shares.append(f"Share<{side}, {part}, {run}>")
    return Type(f"PlainMma<{TYPES[p.sum_dtype]}, {', '.join(shares)}>")
