"""The suite in several processes. In one, Python's share of the work keeps a fast GPU waiting."""

import multiprocessing
from collections.abc import Callable, Sequence
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from functools import cache, partial

from glasshost.errors import Error
from glasshost.plugin import Device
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
    pool = ProcessPoolExecutor(count, multiprocessing.get_context("spawn"))
    try:
        for part in pool.map(check_one, [case.name for case in only]):
            report.add(part)
            progress()
    except BrokenProcessPool:
        raise Error(
            f"a process died after {report.cases} cases: a kernel crashed it, or memory ran out"
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)
    return report


def _check_one(device: str, candidate: str | None, arrays: str, case: str) -> Report:
    return check(device, candidate=candidate, arrays=arrays, only=[_cases_by_name()[case]])


@cache
def _cases_by_name() -> dict[str, Case]:
    return {case.name: case for case in cases()}
