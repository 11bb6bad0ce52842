"""With `GLASSHOST_RECORD` set, each new problem is appended to that file, for `glasshost tune`."""

import io
import json
import os
import warnings
from dataclasses import asdict, is_dataclass

import numpy as np

from glasshost.arrays.dtypes import dtype_name
from glasshost.core.environment import variable
from glasshost.core.fields import Setting
from glasshost.core.op import Op
from glasshost.dispatch.operands import Operands
from glasshost.dispatch.plugins import Memo
from glasshost.dispatch.settings import is_under_test
from glasshost.tables import tuning_key

FORMAT = 1

_RECORDED = Memo()


def is_recording() -> bool:
    return bool(variable("GLASSHOST_RECORD"))


def record(operands: Operands) -> None:
    """Layouts and options only: no operand's values are written."""
    path, problem = variable("GLASSHOST_RECORD"), operands.problem
    if not path or is_under_test() or problem.is_empty or problem.numerics.batch_invariant:
        return
    if (key := (path, tuning_key(problem).bucket)) in _RECORDED:
        return
    _RECORDED.remember(key, True)
    entry = {"format": FORMAT, "precision": problem.numerics.precision}
    line = json.dumps(entry | _described(operands.op.replacing(operands.layouts)))
    try:
        # One write in append mode, so that the lines of several processes do not mix.
        with open(os.path.expanduser(path), "a+b", buffering=0) as file:
            file.write(_ending(file) + f"{line}\n".encode())
    except OSError as error:
        message = f"GLASSHOST_RECORD: cannot write to {path} ({error.strerror})"
        warnings.warn(message, RuntimeWarning, stacklevel=2)


def _ending(file: io.FileIO) -> bytes:
    """What ends the last line, if its writer was killed before it could."""
    if not (size := os.fstat(file.fileno()).st_size):
        return b""
    file.seek(size - 1)
    return b"" if file.read(1) == b"\n" else b"\n"


def _described(op: Op) -> dict[str, object]:
    given = {name: getattr(op, name) for name in op.kinds}
    for name, kind in op.kinds.items():
        if isinstance(kind, Setting) and kind.is_dtype and given[name] is not None:
            given[name] = dtype_name(given[name], name)
    arguments = {name: _value(x) for name, x in given.items() if x is not None}
    return {"op": type(op).__name__, "arguments": arguments | op.recorded_extras}


def _value(x: object) -> object:
    match x:
        case Op():
            return _described(x)
        case _ if is_dataclass(x) and not isinstance(x, type):
            return asdict(x)
        case tuple() | list():
            return [_value(each) for each in x]
        case np.generic():
            return x.item()
        case None | str() | int():
            return x
    return float(x)  # type: ignore[arg-type]
