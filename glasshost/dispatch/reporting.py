"""Each new decision, once, to the logger `glasshost.dispatch`."""

import logging
from collections.abc import Iterable

from glasshost.core.environment import variable
from glasshost.dispatch.plugins import Memo
from glasshost.dispatch.settings import is_under_test
from glasshost.errors import OpError

_LOGGER = logging.getLogger("glasshost.dispatch")
_REPORTED = Memo()


def is_reporting() -> bool:
    """`GLASSHOST_LOG=dispatch` does what a program can do by setting that logger's level."""
    topic = (variable("GLASSHOST_LOG") or "").lower()
    if topic not in ("", "dispatch"):
        raise OpError(f"GLASSHOST_LOG: expected 'dispatch'; got {topic!r}")
    if topic and not _LOGGER.isEnabledFor(logging.INFO):
        _LOGGER.setLevel(logging.INFO)
    if topic and not _LOGGER.hasHandlers():
        _LOGGER.addHandler(handler := logging.StreamHandler())
        handler.setFormatter(logging.Formatter("%(name)s: %(message)s"))
    return _LOGGER.isEnabledFor(logging.INFO) and not is_under_test()


def report(subject: str, facts: Iterable[str]) -> None:
    if (message := f"{subject}: {'; '.join(facts)}") not in _REPORTED:
        _REPORTED.remember(message, True)
        _LOGGER.info(message)
