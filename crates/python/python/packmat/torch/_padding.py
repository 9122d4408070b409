"""Which of a layer's inputs are padding.

A layer does not see the batch's masks, so one is taken to be its own if the shapes agree.
"""

from collections.abc import Mapping
from typing import Any

import torch


class Padding:
    def __init__(self, model: Any) -> None:
        self._has_two_stacks = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
        shows_encoder = self._has_two_stacks and hasattr(model, "get_encoder")
        self._encoders_layers = set(model.get_encoder().modules() if shows_encoder else ())
        self._mask: torch.Tensor | None = None
        self._decoders_mask: torch.Tensor | None = None

    def read_from(self, batch: Mapping[str, Any]) -> None:
        self._mask = batch.get("attention_mask")
        self._decoders_mask = batch.get("decoder_attention_mask")
        tokens = batch.get("decoder_input_ids", batch.get("labels"))
        if self._has_two_stacks and self._decoders_mask is None and tokens is not None:
            self._decoders_mask = torch.ones_like(tokens)

    def real_rows(self, layer: torch.nn.Module, x: torch.Tensor) -> torch.Tensor:
        """`x` as a matrix, without the rows that are certainly padding."""
        if x.is_nested:
            return torch.cat(x.unbind())
        rows = x.reshape(-1, x.shape[-1])
        # A decoder's layers multiply with the encoder's outputs too.
        masks = [self._mask, None if layer in self._encoders_layers else self._decoders_mask]
        fitting = [
            mask.flatten().bool()
            for mask in masks
            if isinstance(mask, torch.Tensor) and x.shape[:-1] in (mask.shape, (mask.numel(),))
        ]
        return rows[torch.stack(fitting).any(0).to(x.device)] if fitting else rows
