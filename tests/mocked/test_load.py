import gc
import sys

import numpy as np

import glasshost as gh
from glasshost.dispatch import plugins
from glasshost.testing import EmulatedKernel


def test_memory_stays_flat_over_100000_calls_of_changing_shapes(device, monkeypatch):
    monkeypatch.setattr(EmulatedKernel, "launch", lambda *_: None)
    monkeypatch.setattr(plugins, "MAX_REMEMBERED", 64)  # So that it is reached many times over.
    tiny = gh.to_device(np.ones((1002, 3, 3), np.float16), device)
    out = gh.run(gh.Gemm(tiny, tiny))

    def memory_after(counts):
        for count in counts:
            gh.run(gh.Gemm(tiny[:count], tiny[:count]))
            op = gh.Gemm(tiny[:count], tiny[:count], out=out[:count])
            for _ in range(99):
                gh.run(op)
        device.card.history.clear()
        gc.collect()
        return sys.getallocatedblocks(), device.card.memory.used_bytes

    (objects, nbytes), (later_objects, later_nbytes) = map(
        memory_after, (range(2, 202), range(202, 1002))
    )
    assert later_nbytes == nbytes
    # A remembered call has about a hundred objects, and up to 32 more may be remembered now.
    assert later_objects - objects < 8000
