"""`patch_linear`."""

from typing import Any, TypeVar

import torch

from glasshost.errors import OpError
from glasshost.integrations.torch.operators import dequantize, gemm, quantize
from glasshost.ops.mx_checks import choice
from glasshost.ops.mx_formats import BLOCK, FORMATS

Model = TypeVar("Model")


class Linear(torch.nn.Linear):  # type: ignore[misc]
    def forward(self, x: Any) -> Any:
        return _by_rows(x, self.weight.mT, bias=self.bias)


class MxLinear(torch.nn.Linear):  # type: ignore[misc]
    """Its weights are the buffers `elements` and `scales`."""

    @property
    def weight(self) -> Any:
        """A copy, for code that asks a layer for its weights' type, or multiplies by itself."""
        return dequantize(self.elements, self.scales, self.format, self.like.dtype)

    def forward(self, x: Any) -> Any:
        encoding = {"b_scales": self.scales.mT, "b_format": self.format}
        return _by_rows(x, self.elements.mT, bias=self.bias, **encoding)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, weights={self.format}"


def patch_linear(model: Model, weights: str | None = None) -> Model:
    """Route the model's `torch.nn.Linear` layers through glasshost, in place, and return it.

    With `weights`, an MX format, each layer whose inputs come in whole blocks of 32 is quantised.
    Subclasses of `Linear` have a `forward` of their own, and are left alone.
    """
    if not isinstance(model, torch.nn.Module):
        raise OpError(f"model: expected a torch.nn.Module; got {type(model).__name__}")
    layers = [x for x in model.modules() if type(x) in (torch.nn.Linear, Linear)]
    encodings = {}
    if weights is not None:
        choice("weights", weights, tuple(FORMATS))
        if any(x.weight.is_meta for x in layers):
            raise OpError("model: has weights on the meta device; load them first")
        # All before any layer changes, so that an error leaves the model as it was.
        whole = (x for x in layers if x.in_features % BLOCK == 0)
        encodings = {x: quantize(x.weight.detach(), weights) for x in whole}

    # The layers stay the same objects, so their hooks, names and ties do too.
    for layer in layers:
        if layer in encodings:
            # It follows the model through `to`, as the weights did.
            layer.register_buffer("like", layer.weight.detach().new_empty(0), persistent=False)
            del layer.weight
            layer.register_buffer("elements", encodings[layer][0])
            layer.register_buffer("scales", encodings[layer][1])
            layer.format = weights
        layer.__class__ = MxLinear if layer in encodings else Linear
    return model


def _by_rows(x: Any, weights: Any, **more: Any) -> Any:
    rows = x.flatten(0, -2) if x.ndim > 1 else x[None]
    return gemm(rows, weights, **more).view(*x.shape[:-1], weights.shape[-1])
