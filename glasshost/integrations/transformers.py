"""`attn_implementation="glasshost"`, for the transformers library."""

from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import sdpa_mask

from glasshost.errors import UnsupportedError
from glasshost.integrations.torch import attention

# With "flash" or "sdpa" in it, some models would take it for another implementation.
_NAME = "glasshost"


def register() -> None:
    AttentionInterface.register(_NAME, _forward)
    # Without a mask function under the same name, even a padded batch would come with no mask.
    AttentionMaskInterface.register(_NAME, sdpa_mask)


def _forward(
    module: Any,
    query: Any,
    key: Any,
    value: Any,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    s_aux: Any = None,
    position_bias: Any = None,
    **others: Any,
) -> tuple[Any, None]:
    """A sliding window is in the mask, which is left out only where the window hides nothing."""
    if dropout:
        raise UnsupportedError("dropout: glasshost is for inference; call the model's eval()")
    if others.get("output_attentions"):
        raise UnsupportedError("output_attentions: glasshost never forms the probabilities")
    queries, mask, causal = query.shape[2], attention_mask, False
    if is_causal is None:
        is_causal = getattr(module, "is_causal", True)
    if mask is None and is_causal and queries > 1:
        # Then the queries are the first tokens, and a static cache's other slots are empty.
        key, value, causal = key[:, :, :queries], value[:, :, :queries], True
    if position_bias is not None:
        mask = _with_bias(mask, position_bias[..., : key.shape[2]])
    q, k, v = (x.transpose(1, 2) for x in (query, key, value))
    return attention(q, k, v, "blhd", causal, mask, scaling, softcap=softcap, sinks=s_aux), None


def _with_bias(mask: Any, bias: Any) -> Any:
    if mask is None:
        return bias
    return torch.where(mask, bias, -torch.inf) if mask.dtype == torch.bool else mask + bias
