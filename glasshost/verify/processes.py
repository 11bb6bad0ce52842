"""The suite in several processes. In one, Python's share of the work keeps a fast GPU waiting."""

import multiprocessing
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from functools import cache, partial

from glasshost.core.device import Device
from glasshost.errors import Error
from glasshost.verify.suite import Report, cases, check
from glasshost.verify.trial import Case


def check_in_processes(
    count: int,
    device: Device,
    *,
    candidate: str | None,
    arrays: str,
    only: Sequence[Case],
    progress: Callable[[], object],
) -> Report:
    """As `check`, for the suite's own cases and installed plugins: a worker finds both by name."""
    report = check(device, candidate=candidate, arrays=arrays, only=[])
    check_one = partial(_check_one, device.name, candidate, arrays)
    # A GPU driver does not survive a fork.
    pool = ProcessPoolExecutor(count, multiprocessing.get_context("spawn"), _end_with_parent)
    # The longest start first, so that no process is left alone with one at the end.
    ordered = sorted(only, key=lambda case: not case.huge)
    try:
        # Not `map`: its cancelling races with a broken pool's, which can leave workers behind.
        for part in [pool.submit(check_one, case.name) for case in ordered]:
            report.add(part.result())
            progress()
    except BrokenProcessPool:
        raise Error(
            f"a process died after {report.cases} cases: a kernel crashed it, or memory ran out"
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)
    return report


def _end_with_parent() -> None:
    """Or the workers of a killed command would keep their memory on the device."""

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _check_one(device: str, candidate: str | None, arrays: str, case: str) -> Report:
    return check(device, candidate=candidate, arrays=arrays, only=[_cases_by_name()[case]])


@cache
def _cases_by_name() -> dict[str, Case]:
    return {case.name: case for case in cases()}
