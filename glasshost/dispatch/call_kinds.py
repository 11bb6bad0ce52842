"""Which kind of call an op makes on a device."""

from glasshost.dispatch.call import Call
from glasshost.dispatch.functional import FunctionalCall
from glasshost.dispatch.operands import Operands
from glasshost.dispatch.recording import record
from glasshost.dispatch.selector import Selector
from glasshost.dispatch.updating import FunctionalUpdatingCall, UpdatingCall
from glasshost.plugin import Device


def call_for(operands: Operands, device: Device, selector: Selector) -> Call:
    kind: type[Call]
    if device.target.is_functional:
        kind = FunctionalCall if operands.op.has_out else FunctionalUpdatingCall
    else:
        kind = Call if operands.op.written == ("out",) else UpdatingCall
    record(operands)
    return kind(operands, device, selector)
