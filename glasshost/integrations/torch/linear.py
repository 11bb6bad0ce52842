"""`patch_linear`."""

import warnings
from collections import Counter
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
    """Its weights are the buffers `elements` and `scales`, but its state is a plain layer's."""

    @property
    def weight(self) -> Any:
        """A copy, for code that asks a layer for its weights' type, or multiplies by itself."""
        return dequantize(self.elements, self.scales, self.format, self.like.dtype)

    def forward(self, x: Any) -> Any:
        encoding = {"b_scales": self.scales.mT, "b_format": self.format}
        return _by_rows(x, self.elements.mT, bias=self.bias, **encoding)

    def _save_to_state_dict(self, state: dict[str, Any], prefix: str, *more: Any) -> None:
        state[f"{prefix}weight"] = self.weight
        super()._save_to_state_dict(state, prefix, *more)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *more: Any) -> None:
        *_, missing, _unexpected, errors = more
        key, rest = f"{prefix}weight", dict(state)
        if (weights := rest.pop(key, None)) is None:
            missing.append(key)
        elif weights.shape != (self.out_features, self.in_features):
            errors.append(f"size mismatch for {key}: {tuple(weights.shape)} does not fit {self}")
        else:
            elements, scales = quantize(weights.detach().to(self.like), self.format)
            self.elements.copy_(elements)
            self.scales.copy_(scales)
        super()._load_from_state_dict(rest, prefix, *more)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, weights={self.format}"


def patch_linear(model: Model, weights: str | None = None) -> Model:
    """Route the model's `torch.nn.Linear` layers through glasshost, in place, and return it.

    With `weights`, an MX format, the layers that can be are quantised. Subclasses of `Linear` have
    a `forward` of their own, and are left alone.
    """
    if not isinstance(model, torch.nn.Module):
        raise OpError(f"model: expected a torch.nn.Module; got {type(model).__name__}")
    layers = [x for x in model.modules() if type(x) in (torch.nn.Linear, Linear, MxLinear)]
    if not layers:
        message = f"patch_linear: this {type(model).__name__} has no plain torch.nn.Linear layer"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    # All before any layer changes, so that an error leaves the model as it was.
    encodings = {} if weights is None else _encodings(model, layers, weights)

    # The layers stay the same objects, so they keep their hooks and names.
    for layer in (x for x in layers if type(x) is not MxLinear):
        if layer in encodings:
            # `like` follows the model through `to`, as the weights did.
            buffers = *encodings[layer], layer.weight.detach().new_empty(0)
            del layer.weight
            for name, buffer in zip(("elements", "scales", "like"), buffers, strict=True):
                layer.register_buffer(name, buffer, persistent=False)
            layer.format = weights
        layer.__class__ = MxLinear if layer in encodings else Linear
    return model


def _encodings(model: Any, layers: list[Any], format: str) -> dict[Any, Any]:
    """Of the layers whose inputs are whole blocks, and whose weights are their own parameter."""
    choice("weights", format, tuple(FORMATS))
    if others := {x.format for x in layers if type(x) is MxLinear} - {format}:
        raise OpError(f"model: is already quantised to {others.pop()}")
    owners = Counter(id(p) for x in model.modules() for p in x.parameters(recurse=False))
    chosen = [
        x
        for x in layers
        if owners[id(x._parameters.get("weight"))] == 1 and x.in_features % BLOCK == 0
    ]
    if any(x.weight.is_meta for x in chosen):
        raise OpError("model: has weights on the meta device; load them first")
    return {x: quantize(x.weight.detach(), format) for x in chosen}


def _by_rows(x: Any, weights: Any, **more: Any) -> Any:
    rows = x.flatten(0, -2) if x.ndim > 1 else x[None]
    return gemm(rows, weights, **more).view(*x.shape[:-1], weights.shape[-1])
