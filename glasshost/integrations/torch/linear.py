"""The layer that `patch_linear` makes of a `torch.nn.Linear`."""

from collections.abc import Callable
from typing import Any

import torch

from glasshost.arrays.torch_arrays import has_modes
from glasshost.dispatch import run
from glasshost.errors import OpError
from glasshost.integrations.torch.mx_storage import MxStorage, encode
from glasshost.integrations.torch.mx_weight import MxWeight, is_quantised, wrap
from glasshost.integrations.torch.operators import gemm
from glasshost.integrations.torch.recording import is_recording
from glasshost.ops.gemm.op import Gemm

_PLAIN_TYPES = torch.Tensor, torch.nn.Parameter


class Linear(torch.nn.Linear):  # type: ignore[misc]
    """It is quantised while its `weight` is an `MxWeight`. Its state is always a plain layer's."""

    def forward(self, input: Any) -> Any:
        return _linear(input, self.weight, self.bias)

    def extra_repr(self) -> str:
        weight = self._parameters.get("weight")
        if is_quantised(weight):
            return f"{super().extra_repr()}, weights={weight.mx.format}"
        return str(super().extra_repr())

    def _apply(self, convert: Callable[[Any], Any], recurse: bool = True) -> Any:
        weight = self._parameters.get("weight")
        if not isinstance(weight, MxWeight):
            return super()._apply(convert, recurse)
        with torch.no_grad():
            converted = weight.converted(convert)
        self._parameters["weight"] = None  # torch would convert the dequantised values.
        try:
            super()._apply(convert, recurse)
        finally:
            self._parameters["weight"] = weight
        if torch._has_compatible_shallow_copy_type(weight, converted):
            weight.rebind(converted)
        else:
            self.weight = torch.nn.Parameter(converted, weight.requires_grad)
        return self

    def _save_to_state_dict(self, state: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(state, prefix, keep_vars)
        weight = state.get(f"{prefix}weight")
        if isinstance(weight, MxWeight) and not keep_vars:
            state[f"{prefix}weight"] = weight.mx.share()

    def _load_from_state_dict(
        self, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *more: Any
    ) -> None:
        weight, new = self._parameters.get("weight"), state.get(f"{prefix}weight")
        if is_quantised(weight):
            weight.mx.settle()  # Or loading its own state would round an earlier write away.
        if is_quantised(weight) and isinstance(new, torch.Tensor) and new.shape == weight.shape:
            new = new.detach()
            if not metadata.get("assign_to_params_buffers") and not weight.is_meta:
                new = new.to(weight.device, weight.dtype)
            storage = MxStorage(weight.mx.format, new.dtype, *encode(new, weight.mx.format))
            state[f"{prefix}weight"] = wrap(storage, new.shape)
        super()._load_from_state_dict(state, prefix, metadata, *more)


@torch.fx.wrap  # type: ignore[untyped-decorator]
def _linear(x: Any, weight: Any, bias: Any) -> Any:
    """`torch.fx.symbolic_trace` keeps it as one call, as it keeps a plain layer."""
    if _is_plain_call(x, weight, bias):
        return run(Gemm(x, weight.mT, bias=bias))
    if x.is_nested:
        return _nested_linear(x, weight, bias)
    weight, scales, format = _stored(weight)
    device = x.device.type
    if device != "meta" and torch.is_autocast_enabled(device):
        dtype = torch.get_autocast_dtype(device)
        x, weight, bias = (_autocast(each, dtype) for each in (x, weight, bias))
    rows = x.flatten(0, -2) if x.ndim > 1 else x[None]
    y = gemm(rows, weight.mT, bias=bias, b_scales=scales, b_format=format)
    return y.view(*x.shape[:-1], y.shape[-1])


def _is_plain_call(x: Any, weight: Any, bias: Any) -> bool:
    """Whether nothing would notice that we skip the operator.

    On the CPU, torch's two dispatches into Python take as long as a small layer's product.
    """
    if torch.compiler.is_compiling():
        return False
    for each in (x, weight) if bias is None else (x, weight, bias):
        if type(each) not in _PLAIN_TYPES or not each.is_cpu or each.is_neg():
            return False
    if x.is_nested or x.layout != torch.strided or x.ndim < 2 or not x.is_contiguous():
        return False
    return not (
        has_modes()
        or torch._C._are_functorch_transforms_active()
        or torch._C._autograd._profiler_enabled()
        or torch.is_autocast_enabled("cpu")
    )


def _stored(weight: Any) -> tuple[Any, Any, str | None]:
    """The matrix to multiply by, with its transposed scales and its format if it is quantised."""
    if not isinstance(weight, MxWeight):
        return weight, None, None
    if weight.requires_grad and torch.is_grad_enabled():
        return weight, None, None  # The operator refuses it.
    if not torch.compiler.is_compiling():
        weight.mx.release()
        if torch.jit.is_tracing():
            raise OpError("weight: is quantised, which TorchScript cannot save; use torch.export")
        if is_recording(weight):
            weight.mx.record()
    if (dense := weight.dense) is not None:
        return dense, None, None
    if weight.dtype == torch.float64:  # No product takes MX beside float64.
        return weight.clone(), None, None
    return weight.elements, weight.scales.mT, weight.mx.format


def _autocast(x: Any, dtype: Any) -> Any:
    is_eligible = x is not None and x.is_floating_point() and x.dtype != torch.float64
    return x.to(dtype) if is_eligible else x


def _nested_linear(x: Any, weight: Any, bias: Any) -> Any:
    if x.layout == torch.jagged:
        values = _linear(x.values(), weight, bias)
        return torch.nested.nested_tensor_from_jagged(
            values,
            x.offsets(),
            x.lengths(),
            x._ragged_idx,
            x._maybe_min_seqlen,
            x._maybe_max_seqlen,
        )
    return torch.nested.as_nested_tensor([_linear(part, weight, bias) for part in x.unbind()])
