"""From a kit kernel and its configuration to the source that a vendor compiles."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache, lru_cache
from importlib.resources import files
from string import Template
from typing import Any, NamedTuple

from glasshost.core.frame import Declined
from glasshost.core.kernel import Constant, Kernel, Launch
from glasshost.core.problem import Problem
from glasshost.core.target import Target
from glasshost.kit.structs import Struct, StructType, declarations

Headers = tuple[tuple[str, str], ...]


class Type(str):
    """A C++ type, as the value of a configuration's member."""


class Enumerator(str):
    """`Enum::name`, as the value of a configuration's member."""


class Definition(NamedTuple):
    """A generated C++ type, which may use the kernel's argument structs and `header`."""

    name: str
    text: str
    header: str


# A `StructType` or a `Definition` is declared ahead of the kernel's header, under its own name.
# No plain `str` is a valid member, so no text of a user's can reach the compiler.
Config = Mapping[str, "bool | int | Type | Enumerator | StructType | Definition | _Frozen | Config"]

TYPES = {
    "float64": Type("double"),
    "float32": Type("float"),
    "float16": Type("half"),
    "bfloat16": Type("bfloat"),
    "float8_e4m3fn": Type("E4M3"),
    "float8_e5m2": Type("E5M2"),
    "float8_e4m3fnuz": Type("E4M3Fnuz"),
    "float8_e5m2fnuz": Type("E5M2Fnuz"),
    "float4_e2m1fn": Type("E2M1"),
    "uint8": Type("Byte"),
    "uint32": Type("unsigned"),
    "int32": Type("int"),
    "bool": Type("bool"),
}
_INCLUDE = re.compile(r'^#include "(.+)"', re.MULTILINE)
MAX_BLOCKS = 2**31 - 1


@dataclass(frozen=True)
class Atom:
    """A vendor's matrix instruction, as the host must know it. block_mma.h has the C++ side."""

    type: Type
    m: int
    n: int
    k: int
    # Lines in shared memory are free of bank conflicts an odd multiple of this many elements
    # apart: if they run along k, and if they run across it.
    pitches: tuple[int, int]
    sum_bytes: int = 4
    flushes_subnormals: bool = False


class TileShape(NamedTuple):
    """A tile that the tiled kernels may use."""

    m: int
    n: int
    depth_bytes: int
    # The part that one warp computes, or on the SIMT path one thread.
    part_m: int
    part_n: int
    # Relative to the others of its table, on a full device.
    speed: float
    # For a raw MX tile: its K slices, which are one atom deep each. See sliced_k_mma.h.
    k_slices: int = 1


class MxOperands(NamedTuple):
    """What decides whether an atom can read a GEMM's MX bytes as they are stored."""

    dtype: str
    # None for an operand that is not MX.
    a_format: str | None
    b_format: str | None
    is_a_column_major: bool


class RawTiles(NamedTuple):
    """An atom that reads MX bytes as they are stored, and the tiles that may use it."""

    atom: Atom
    # Those that it reads so: "b", or "ab".
    operands: str
    # Their depths are as if the operands had been decoded.
    shapes: tuple[TileShape, ...]
    stages: int


class Fp8Tiles(NamedTuple):
    """An atom that multiplies block FP8 by block FP8, and the tiles that may use it."""

    atom: Atom
    # For each format that it takes, the `Recoder` of encoded_loader.h's BlockScaledLoader.
    recoders: Mapping[str, Type]
    # Each is one atom deep.
    shapes: tuple[TileShape, ...]


class Dialect(ABC):
    """What a plugin supplies so that the kit runs on its platform."""

    plugin: str
    platform: str
    # The package whose `include` folder has prelude.h, atoms.h and entry.h.
    package: str
    atoms_header, entry_header = "atoms.h", "entry.h"
    # What `Device.lacks` calls the compiler.
    compiler: str
    # The registers that a thread of a tiled kernel can spare for sums, in bytes.
    sum_bytes_per_thread: int
    # All the 32-bit registers that a thread can have.
    registers_per_thread = 255
    # If a grid's rows are limited: their length. The entry point then also gets the block count.
    blocks_per_row: int | None = None
    # As its targets' `is_functional`: a kernel cannot write over a part of an array.
    is_functional = False

    @abstractmethod
    def atom(self, target: Target, dtype: str) -> Atom | None:
        """The matrix instruction for inputs of a type, if there is one."""

    def attention_atom(self, target: Target, dtype: str) -> Atom | None:
        """The same, with float32 sums that it can turn into an operand. None: SIMT arithmetic."""
        atom = self.atom(target, dtype)
        return atom if atom and atom.sum_bytes == 4 else None

    def fp8_atoms(self, target: Target, dtype: str, fp8: str) -> tuple[Atom, Atom] | None:
        """Atoms whose b is a tile of FP8 that runs along k, and across it, if there are any."""
        return None

    def wide_atoms(self, target: Target) -> tuple[Atom, Atom] | None:
        """The same for tiles of float32, where only float64 matrix units multiply it exactly."""
        return None

    def raw_tiles(self, target: Target, operands: MxOperands) -> RawTiles | None:
        """For a GEMM with an MX operand, if there is such an atom."""
        return None

    def fp8_tiles(self, target: Target) -> Fp8Tiles | None:
        """For a GEMM of block FP8 on both sides under `precision="fast"`, if there is an atom."""
        return None

    def refusal(self, problem: Problem) -> str | None:
        """Why the platform cannot take the problem, whatever the kernel."""
        return None

    def matrix_tiles(self, target: Target, dtype: str) -> tuple[TileShape, ...]:
        """The tiles to choose from on tensor cores, if the kit's own do not suit."""
        return ()

    def has_registers_for_c(self, target: Target) -> bool:
        """Whether the largest tile can add `c` without spilling. It never can also decode MX."""
        return True

    def stages(self, target: Target) -> int:
        """How many tiles to have in shared memory at once: 2 unless copies are asynchronous."""
        return 2

    def launch(
        self,
        name: str,
        config: Config,
        arrays: Struct,
        params: Struct,
        *,
        blocks: int,
        threads: int,
        shared_memory: int = 0,
        outputs: tuple[str, ...] = (),
    ) -> Launch:
        """A launch of the kit's kernel `name`, with its `Arrays` and its `Params`.

        `outputs` names the arrays that it writes. By default that is the last one.
        """
        if blocks > MAX_BLOCKS:
            raise Declined(f"would need {blocks} blocks, more than one launch can have")
        config, per_row = {"kThreads": threads, "kResident": 0, **config}, blocks
        arguments = (*arrays.arguments, *params.arguments)
        if self.blocks_per_row:
            config["kBlocksPerRow"] = self.blocks_per_row
            per_row, arguments = min(blocks, self.blocks_per_row), (*arguments, Constant(blocks))
        rows = -(-blocks // max(per_row, 1))
        kernel = self.kernel(name, {"Arrays": arrays.type, "Params": params.type, **config})
        return Launch(kernel, per_row, threads, arguments, shared_memory, rows, outputs=outputs)

    def kernel(self, name: str, config: Config) -> Kernel:
        """The kernel `name`, configured: for "small_gemm", the SmallGemm of small_gemm.h.

        With "package:" before the name, that package's `include` folder is searched too.
        """
        return _kernel(self.atoms_header, self.entry_header, self.sources, name, _frozen(config))

    @property
    def sources(self) -> tuple[str, ...]:
        """The packages whose `include` folders its kernels may use."""
        return "glasshost.kit", self.package

    def headers(self) -> Headers:
        return sum(map(_headers, self.sources), ())


class _Frozen(tuple[tuple[Any, ...], ...]):
    """A `Config` as a key: its names, its values and their types.

    Equal values of other types give other C++, as 1 and True do.
    """

    __slots__ = ()


_MEMBER_TYPES = frozenset({bool, int, Type, Enumerator, StructType, Definition, _Frozen})


def settled(config: Config) -> Config:
    """For a configuration that many launches use: its inner ones become keys only once."""
    return {name: _member(name, x) for name, x in config.items()}


def _frozen(config: Config) -> _Frozen:
    values: tuple[object, ...] = tuple(config.values())
    types = tuple(map(type, values))
    if not _MEMBER_TYPES.issuperset(types):
        values = tuple(
            [x if type(x) in _MEMBER_TYPES else _member(name, x) for name, x in config.items()]
        )
    return _Frozen((tuple(config), values, types))


def _member(name: str, value: Any) -> Any:
    if isinstance(value, (dict, Mapping)):
        return _frozen(value)
    if not isinstance(value, tuple(_MEMBER_TYPES)):
        raise TypeError(f"{name}: a kernel cannot be configured with {value!r}")
    return value


@lru_cache(maxsize=1024)
def _kernel(atoms: str, entry: str, sources: tuple[str, ...], name: str, config: _Frozen) -> Kernel:
    package, _, stem = name.rpartition(":")
    values = config[1]
    structs = declarations(tuple(x for x in values if isinstance(x, StructType)))
    for x in values:
        if isinstance(x, Definition):
            structs += f'\n\n#include "{x.header}"\n\nnamespace glass {{\n{x.text}\n}}'
    source = Template(_read("glasshost.kit", "kernel.cpp.in")).substitute(
        atoms=atoms,
        entry=entry,
        structs=structs,
        name=stem,
        kernel=stem.title().replace("_", ""),
        config="\n".join(_declare("Config", config)),
    )
    packages = (*sources, package) if package else sources
    return Kernel(stem, source, included_headers(tuple(_INCLUDE.findall(source)), packages))


@cache
def included_headers(names: tuple[str, ...], packages: tuple[str, ...]) -> Headers:
    """Those headers and all that they include, so that an edit of another changes no kernel."""
    known = {name: text for package in packages for name, text in _headers(package)}
    found: dict[str, str] = {}
    pending = list(names)
    while pending:
        if (name := pending.pop()) in known and name not in found:
            found[name] = known[name]
            pending += _INCLUDE.findall(known[name])
    return tuple(sorted(found.items()))


@cache
def _read(package: str, name: str) -> str:
    return files(package).joinpath(name).read_text(encoding="utf-8")


@cache
def _headers(package: str) -> Headers:
    names = sorted(entry.name for entry in files(package).joinpath("include").iterdir())
    return tuple((name, _read(package, f"include/{name}")) for name in names if name.endswith(".h"))


def _declare(name: str, value: object) -> Iterator[str]:
    if isinstance(value, _Frozen):
        yield f"struct {name} {{"
        members = zip(*value[:2], strict=True)
        yield from (f"  {line}" for member in members for line in _declare(*member))
        yield "};"
    elif isinstance(value, StructType | Definition):
        yield f"using {name} = glass::{value.name};"
    elif isinstance(value, Type):
        yield f"using {name} = {value};"
    elif isinstance(value, Enumerator):
        yield f"CONST {value.partition('::')[0]} {name} = {value};"
    else:
        yield f"CONST {type(value).__name__} {name} = {str(value).lower()};"
