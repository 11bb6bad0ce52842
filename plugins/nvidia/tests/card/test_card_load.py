"""What a server meets, on a real card. Memory is measured, so nothing else may use the card."""

import gc
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import glasshost as gh
from glasshost.dispatch import plugins

PROGRAM = """
import numpy, glasshost as gh
a = numpy.ones((9, 5, 5), "float32")
print(gh.run(gh.Gemm(a, a), device="cuda:0", candidate="nvidia.simt")[8, 4, 4])
"""


def in_new_processes(count, cache):
    """Each must get the right result. Returns what each complained of."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    environment = {**os.environ, "GLASSHOST_CACHE": str(cache)}
    command = [sys.executable, "-c", PROGRAM]
    started = [subprocess.Popen(command, env=environment, **options) for _ in range(count)]
    results, complaints = zip(*(x.communicate(timeout=120) for x in started), strict=True)
    assert results == ("5.0\n",) * count, complaints
    return list(complaints)


def test_processes_race_on_an_empty_cache_and_then_on_a_damaged_one(tmp_path):
    assert in_new_processes(8, tmp_path) == [""] * 8
    entries = list((tmp_path / "kernels").iterdir())
    assert entries
    for entry in entries:
        assert not entry.name.startswith(".")
        entry.write_bytes(entry.read_bytes()[:-9] + b"damaged!!")
    assert "is damaged" in "".join(in_new_processes(4, tmp_path))
    assert in_new_processes(1, tmp_path) == [""]


@pytest.mark.parametrize("obstacle", ["a read-only folder", "a file"])
def test_a_cache_that_cannot_be_written_costs_a_warning(tmp_path, obstacle):
    if obstacle == "a file":
        (cache := tmp_path / "cache").touch()
    elif os.geteuid() == 0:
        cache = Path("/proc/self")  # No mode keeps root out.
    else:
        (cache := tmp_path / "cache").mkdir(mode=0o500)
    (complaint,) = in_new_processes(1, cache)
    assert "cannot write to" in complaint


def test_out_of_memory_is_a_device_error_and_nothing_more():
    def ones(*shape):
        return gh.to_device(np.ones(shape, "float32"), "cuda:0")

    small = gh.Gemm(ones(9, 4000), ones(4000, 70), activation="swish")
    vast_result = gh.Gemm(ones(10**6, 2), ones(2, 10**6))
    # The library needs a copy of `a` for each product of the batch.
    vast_scratch = gh.Gemm(ones(2, 1, 4096, 4096), ones(8192, 4096, 2))
    for op in (vast_result, vast_scratch):
        with pytest.raises(gh.DeviceError, match=r"(?i)out.?of.?memory"):
            gh.run(op, candidate="nvidia.cublaslt")
        assert (gh.run(small).numpy() == 4000).all()


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def test_memory_stays_flat_over_100000_calls_of_changing_shapes(torch, monkeypatch):
    monkeypatch.setattr(plugins, "MAX_REMEMBERED", 256)  # So that it is reached many times over.
    tiny = torch.ones(1300, 3, 3, device="cuda")
    x, w = (torch.ones(n, 1024, device="cuda", dtype=torch.bfloat16) for n in (1300, 2048))
    q = torch.ones(1, 1300, 2, 64, device="cuda", dtype=torch.float16)

    def memory_after(counts, repeats):
        for n in counts:
            for _ in range(repeats):
                gh.run(gh.Gemm(tiny[:n], tiny[:n]))
                gh.run(gh.Gemm(x[:n], w.T, activation="swish"))
                result = gh.run(gh.Attention(q[:, :n], q, q, layout="blhd", causal=True))
        assert (result == 1).all()
        del result
        gc.collect()
        torch.cuda.empty_cache()
        return resident_bytes(), torch.cuda.mem_get_info()[0]

    # The first round loads every kernel, and meets the largest scratch.
    host, free = memory_after(range(300, 1300), 1)
    later_host, later_free = memory_after(range(300, 1300), 34)
    assert later_host - host < 16 << 20
    assert free - later_free <= 4 << 20
