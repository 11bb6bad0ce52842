"""Which kind of call an op makes on a device."""

from glasshost.dispatch.call import Call
from glasshost.dispatch.functional import FunctionalCall
from glasshost.dispatch.operands import Operands
from glasshost.dispatch.selector import Selector
from glasshost.dispatch.updating import UpdatingCall
from glasshost.plugin import Device


def call_for(operands: Operands, device: Device, selector: Selector) -> Call:
    if not operands.op.has_out:
        return UpdatingCall(operands, device, selector)
    kind = FunctionalCall if device.target.is_functional else Call
    return kind(operands, device, selector)
