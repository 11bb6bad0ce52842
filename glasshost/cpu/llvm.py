"""Compiling LLVM IR for this processor, and loading it into the process. It needs llvmlite."""

import threading
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import llvmlite
from llvmlite import binding

from glasshost.core.cache import cached
from glasshost.cpu import vector_math

# llvmlite locks each of its calls, but loading takes several.
_loading = threading.Lock()


@cache
def _features() -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding.get_host_cpu_features()


def vector_bytes() -> int:
    """NEON's registers have half as many, and two at a time hide their latency."""
    return 64 if _features().get("avx512f") else 32


def has_pair_products() -> bool:
    """Of bfloat16, in AVX-512. Where there is AMX too, a library that uses it is far faster."""
    return bool(_features().get("avx512bf16") and not _features().get("amx-bf16"))


def unusable() -> str | None:
    if binding.get_process_triple().startswith("x86") and not _features().get("fma"):
        return "needs a processor with fused multiply-adds"
    return None


def _has_vector_math() -> bool:
    return bool(_features().get("avx2")) and vector_math.is_available()


def version() -> str:
    """All that the machine code depends on, apart from the IR."""
    features = _features().flatten() + " libmvec" * _has_vector_math()
    return f"llvmlite {llvmlite.__version__} {binding.get_host_cpu_name()} {features}"


def _machine() -> Any:
    features, target = _features().flatten(), binding.Target.from_default_triple()
    return target.create_target_machine(binding.get_host_cpu_name(), features, opt=1, jit=True)


class Function:
    """Machine code, which is valid at `address` for as long as this object lives."""

    def __init__(
        self,
        name: str,
        key: Iterable[str],
        make_module: Callable[[], object],
        *,
        optimise: bool = False,
    ) -> None:
        """`make_module` is called only if the compile cache has nothing under `key`.

        Loops gain from `optimise`. Unrolled code does not, and would take far longer to compile.
        """

        def build() -> bytes:
            text = str(make_module())
            if _has_vector_math():
                text = vector_math.with_vector_calls(
                    text, 512 if _features().get("avx512f") else 256
                )
            module = binding.parse_assembly(text)
            module.triple = binding.get_process_triple()
            machine = _machine()
            if optimise:
                options = binding.create_pipeline_tuning_options(speed_level=2)
                options.loop_vectorization, options.loop_unrolling = False, True
                passes = binding.create_pass_builder(machine, options)
                passes.getModulePassManager().run(module, passes)
            code: bytes = machine.emit_object(module)
            return code

        code = cached((version(), name, *key), build)
        with _loading:
            self._engine = binding.create_mcjit_compiler(binding.parse_assembly(""), _machine())
            self._engine.add_object_file(binding.ObjectFileRef.from_data(code))
            self._engine.finalize_object()
            self.address: int = self._engine.get_function_address(name)
