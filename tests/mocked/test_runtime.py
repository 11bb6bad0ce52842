import gc
import os
import struct
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import glasshost as gh
from glasshost import verify
from glasshost.testing.helpers import assert_conforms, thinned

from .conftest import ARCHITECTURES

SIDE_STREAM = 0x7000


def ones(*shape, dtype="float32"):
    return np.ones(shape, dtype)


def with_scratch(put, rows=70, value=1):
    """An op for which the vendor's library wants a workspace. Every result is 200 x value."""
    return gh.Gemm(put(ones(rows, 200) * value), put(ones(200, 30)))


def work(device):
    """What has been put on the device's streams since the last look."""
    events = [x for x in device.card.history if x.what != "synchronize"]
    device.card.history.clear()
    return events


def test_a_mocked_device_is_found_by_name_and_as_the_best(device):
    assert gh.devices()[0] is device
    for name in (device.name, "auto", device):
        assert gh.to_device(ones(2), name).device is device


def test_numpy_operands_go_there_and_the_result_comes_back(device):
    cases = [
        case for case in verify.cases(huge=False) if "6x8x4" in case.name or "stride" in case.name
    ]
    candidate = gh.explain(gh.Gemm(ones(2, 2), ones(2, 2)), device=device).candidate
    only = thinned(cases, 4)
    assert_conforms(
        verify.check(device, candidate=f"{candidate}:tier=warp", arrays="numpy", only=only)
    )


def test_explain_lists_the_transfers_and_does_no_work(device):
    weights = gh.to_device(ones(4, 4), device)
    explanation = gh.explain(gh.Gemm(ones(9, 4, 4), weights), device=device)
    assert explanation.copies == [f"a: to {device.name}", "out: back to the host"]
    assert gh.explain(gh.Gemm(weights, weights)).copies == []
    assert (work(device), device.card.binaries) == ([], {})


def test_gpu_arrays_never_fall_back_to_the_cpu(device):
    a = gh.to_device(ones(2, 2), device)
    with pytest.raises(gh.OpError, match=f"a: is on {device.name}; expected cpu"):
        gh.run(gh.Gemm(a, a), device="cpu")
    with pytest.raises(gh.UnsupportedError):
        gh.run(gh.Gemm(a, a), candidate="cpu.numpy")
    for call in (gh.run, gh.plan):
        with pytest.raises(gh.OpError, match=f"b: is on cpu; expected {device.name}"):
            call(gh.Gemm(a, ones(2, 2)))


def test_a_dlpack_producer_is_asked_to_order_its_work_before_ours(device):
    class Producer:
        def __dlpack_device__(self):
            return array.__dlpack_device__()

        def __dlpack__(self, **arguments):
            streams.append(arguments["stream"])
            return array.__dlpack__(**arguments)

    array, streams = gh.to_device(ones(3, 3), device), []
    assert (gh.run(gh.Gemm(Producer(), array)).numpy() == 3).all()
    assert set(streams) == {{"cuda": 1, "hip": 0}[device.place.platform]}


def test_an_empty_result_launches_nothing(device):
    assert gh.run(gh.Gemm(ones(0, 3, 3), ones(3, 3)), device=device).shape == (0, 3, 3)
    assert work(device) == []


def test_a_changing_batch_or_token_count_compiles_nothing_new(device):
    def run_all(size):
        gh.run(gh.Gemm(ones(size, 6, 6), ones(size, 6, 6)), device=device)
        gh.run(gh.Gemm(ones(min(size, 64), 16), ones(16, 24)), device=device)
        gh.run(gh.Gemm(ones(2, min(size, 64), 16), ones(16, 24)), device=device)
        gh.run(gh.Gemv(ones(size + 1, 128), ones(128)), device=device)

    run_all(5)
    compiled = len(device.card.binaries)
    for size in (1, 2, 63, 1001):
        run_all(size)
    assert len(device.card.binaries) == compiled == 3


def test_work_goes_on_the_current_stream_without_a_sync(device, cupy):
    small = gh.Gemm(cupy.array(ones(8, 8)), cupy.array(ones(8, 8)))
    ops = [small, with_scratch(cupy.array)]
    step = gh.plan(*ops)
    for call in (step, lambda: [gh.run(op) for op in ops]):
        for stream in (SIDE_STREAM, 0):
            device.card.history.clear()
            with cupy.on_stream(stream):
                call()
            assert [x.stream for x in device.card.history] == [stream] * 2
    assert type(step()) is cupy.ndarray


def test_arrays_of_two_libraries_are_ordered_on_both_streams(device, cupy):
    op = gh.Gemm(cupy.array(ones(8, 8)), gh.to_device(ones(8, 8), device))
    with cupy.on_stream(SIDE_STREAM):
        gh.run(op)
    assert work(device) == [
        ("wait", SIDE_STREAM, 0),
        ("small_gemm", SIDE_STREAM, None),
        ("wait", 0, SIDE_STREAM),
    ]


def test_a_second_device_is_used_without_becoming_current(device, plug_in):
    second = plug_in()
    a = gh.to_device(ones(8, 8), second)
    ops = [gh.Gemm(a, a), with_scratch(lambda x: gh.to_device(x, second))]
    with device.current():
        assert [gh.run(op).numpy()[0, 0] for op in ops] == [8, 200]
        assert device.is_current()
    assert (len(work(device)), len(work(second))) == (0, 2)
    with pytest.raises(gh.OpError, match=f"b: is on {device.name}; expected {second.name}"):
        gh.run(gh.Gemm(a, gh.to_device(ones(8, 8), device)))


def test_threads_with_their_own_streams_and_a_cold_cache(device, cupy, tmp_path, monkeypatch):
    monkeypatch.setenv("GLASSHOST_CACHE", str(tmp_path))
    start = threading.Barrier(8)

    def worker(value):
        small = gh.Gemm(cupy.array(ones(50, 5, 5) * value), cupy.array(ones(5, 5)))
        ops = [small, with_scratch(cupy.array, value=value)]
        start.wait()
        with cupy.on_stream(SIDE_STREAM + value):
            return {x for _ in range(20) for op in ops for x in gh.run(op).inner.numpy().flat}

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(worker, range(1, 9))) == [{5 * x, 200 * x} for x in range(1, 9)]
    assert len(device.card.binaries) == 1


def test_scratch_is_given_back_unless_a_graph_captured_it(device, cupy):
    op = with_scratch(cupy.array)
    op.out = gh.run(op)
    idle = device.card.memory.used_bytes
    gh.run(op)
    assert device.card.memory.used_bytes == idle

    for capturing in (False, True):
        step = gh.plan(op)
        planned = device.card.memory.used_bytes
        device.card.capturing = {SIDE_STREAM} if capturing else set()
        with cupy.on_stream(SIDE_STREAM):
            step()
        assert idle < planned == device.card.memory.used_bytes
        del step
        gc.collect()
        assert device.card.memory.used_bytes == (planned if capturing else idle)


def test_out_of_memory_is_a_device_error_and_nothing_more(device, monkeypatch):
    monkeypatch.setattr("glasshost.core.gpu._KEPT_BYTES", 0)
    op = with_scratch(lambda x: gh.to_device(x, device))
    op.out = gh.run(op)
    room, device.card.capacity = device.card.capacity, device.card.memory.used_bytes
    with pytest.raises(gh.DeviceError, match=r"(?i)out.?of.?memory"):
        gh.run(op)
    device.card.capacity = room
    assert (gh.run(op).numpy() == 200).all()


def test_the_device_times_work(device):
    seconds = device.time(lambda: threading.Event().wait(0.01), 0)
    assert seconds() >= 0.01


def in_new_process(vendor, body):
    program = f"""
import os, numpy, glasshost as gh
from glass_{vendor}.testing import mock_device

def multiply(device):
    a = numpy.ones((9, 5, 5), "float32")
    print(gh.run(gh.Gemm(a, a), device=device)[8, 4, 4], flush=True)

def forked(work):
    if os.fork() == 0:
        try:
            work()
        except gh.DeviceError as error:
            print(error, flush=True)
        os._exit(0)
    os.wait()

def on_a_mock(then=lambda device: None):
    with mock_device({ARCHITECTURES[vendor]!r}) as device:
        multiply(device)
        then(device)
{body}"""
    command = [sys.executable, "-W", "error::RuntimeWarning", "-c", program]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)


def test_a_fork_works_before_the_gpu_is_used_and_is_a_clear_error_after(vendor):
    body = """
gh.candidates()
forked(on_a_mock)
on_a_mock(lambda device: (forked(lambda: multiply(device)), forked(lambda: multiply("cpu"))))
"""
    before, parent, after, on_cpu = (
        in_new_process(vendor, body).communicate(timeout=120)[0].splitlines()
    )
    assert before == parent == on_cpu == "5.0"
    assert "forked" in after


def test_processes_racing_on_an_empty_cache(vendor, tmp_path):
    # The fakes and the emulator come from the usual cache: they take the longest to build.
    body = f"""
from glasshost.testing import emulator
with mock_device():
    emulator._runtime()
os.environ["GLASSHOST_CACHE"] = {str(tmp_path)!r}
on_a_mock()
"""
    racers = [in_new_process(vendor, body) for _ in range(4)]
    assert [racer.communicate(timeout=300)[0] for racer in racers] == ["5.0\n"] * 4
    assert in_new_process(vendor, body).communicate()[0] == "5.0\n"  # With no warning.
    assert not [name for name in os.listdir(tmp_path / "kernels") if name.startswith(".")]


def test_a_plan_is_ordered_on_the_streams_of_all_its_ops(device, cupy):
    ours, theirs = gh.to_device(ones(8, 8), device), cupy.array(ones(8, 8))
    step = gh.plan(gh.Gemm(ours, ours), gh.Gemm(theirs, theirs))
    with cupy.on_stream(SIDE_STREAM):
        step()
        assert [x[1:] for x in work(device)] == [
            (0, SIDE_STREAM),
            (0, None),
            (0, None),
            (SIDE_STREAM, 0),
        ]
        device.card.capturing = {SIDE_STREAM}
        step()
        assert work(device) == [("small_gemm", SIDE_STREAM, None)] * 2


def test_a_plan_follows_the_current_stream_in_any_thread(device, cupy):
    a = cupy.array(ones(8, 8))
    step = gh.plan(gh.Gemm(a, a))
    streams = [SIDE_STREAM, 0, SIDE_STREAM, *range(SIDE_STREAM, SIDE_STREAM + 70), 0]

    def call_on(stream):
        with cupy.on_stream(stream):
            step()

    device.card.history.clear()
    with ThreadPoolExecutor(1) as pool:  # Its thread has no current context.
        for stream in streams:
            call_on(stream)
            pool.submit(call_on, stream).result()
    assert [x.stream for x in device.card.history] == [x for x in streams for _ in range(2)]
    assert (gh.to_device(step(), "cpu").numpy() == 8).all()


def test_no_two_threads_streams_or_graphs_borrow_the_same_scratch(device):
    def borrow(stream):
        address = device.borrow(256, stream)
        held.append((address, stream))
        return address

    held, streams = [], range(SIDE_STREAM, SIDE_STREAM + 12)
    addresses = [borrow(stream) for stream in streams]
    with ThreadPoolExecutor(1) as pool:
        addresses.append(pool.submit(device.borrow, 256, SIDE_STREAM).result())
        device.card.capturing = {SIDE_STREAM}
        addresses.append(borrow(SIDE_STREAM))
        assert len(set(addresses)) == 14
    for address, stream in held:
        device.release(address, stream)
    assert device.card.memory.used_bytes == 8 * 256  # What this thread keeps.


def test_dropping_an_array_does_not_break_a_capture(device):
    array = gh.to_device(ones(4), device)
    device.card.capturing = {SIDE_STREAM}
    del array
    assert device.card.memory.used_bytes == 0


def test_a_device_without_memory_pools(device, monkeypatch):
    monkeypatch.setattr("glasshost.core.gpu._KEPT_BYTES", 0)
    device.card.has_pools = False
    assert (gh.run(with_scratch(lambda x: gh.to_device(x, device))).numpy() == 200).all()


@pytest.mark.parametrize(
    "index", [np.s_[..., 1], np.s_[::-1, 1:, ::2], np.s_[:, 1], np.s_[1, 2, 3]]
)
def test_copy_from_writes_a_slice_without_reading_its_neighbours(device, monkeypatch, index):
    expected = np.arange(60.0).reshape(3, 4, 5)
    array = gh.to_device(expected, device)
    expected[index] *= -1
    with monkeypatch.context() as patch:
        patch.setattr(device, "download", None)
        array[index].copy_from(expected[index])
    np.testing.assert_array_equal(array.numpy(), expected)


def test_an_interrupt_leaves_no_other_calls_addresses_in_a_launch(device, monkeypatch):
    interrupts = []

    class Interruptible(struct.Struct):
        def pack_into(self, *arguments):
            super().pack_into(*arguments)
            if interrupts:
                raise interrupts.pop()

    monkeypatch.setattr("glasshost.core.kernel._compiled", Interruptible)
    a, ours, theirs = (gh.to_device(ones(4, 4), device) for _ in range(3))
    gh.run(gh.Gemm(a, a, out=ours))
    interrupts.append(KeyboardInterrupt)
    with pytest.raises(KeyboardInterrupt):
        gh.run(gh.Gemm(a, a, out=theirs))
    gh.run(gh.Gemm(a, a, out=ours))
    assert (theirs.numpy() == 1).all()
