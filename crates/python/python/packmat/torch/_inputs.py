"""Which inputs a layer's matrices meet."""

import copy
from collections.abc import Iterator
from typing import Any

import torch

from ._layers import multiplies


def has_matrices(layer: torch.nn.Module) -> bool:
    return multiplies(layer) or isinstance(layer, torch.nn.MultiheadAttention)


def matrices_and_inputs(
    layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Each weight of a layer that is called with these arguments, with what it multiplies."""
    if not isinstance(layer, torch.nn.MultiheadAttention):
        x, *_ = *args, *kwargs.values()
        yield layer.weight, x
        return
    # A subclass may have other arguments, and use its matrices otherwise.
    if type(layer).forward is not torch.nn.MultiheadAttention.forward:
        return
    named = dict(zip(["query", "key", "value"], args, strict=False)) | kwargs
    inputs = [named["query"], named["key"], named["value"]]
    if layer.in_proj_weight is None:
        weights = [layer.q_proj_weight, layer.k_proj_weight, layer.v_proj_weight]
    else:
        weights = [layer.in_proj_weight] * 3
    yield from zip(weights, inputs, strict=True)
    heads, _ = _without_output_matrix(layer).forward(*args, **kwargs)
    yield layer.out_proj.weight, heads


def _without_output_matrix(attention: torch.nn.MultiheadAttention) -> torch.nn.MultiheadAttention:
    """It multiplies with `out_proj` without calling it, so no hook sees those inputs."""
    weight = attention.out_proj.weight
    has_bias = attention.out_proj.bias is not None
    identity = torch.nn.utils.skip_init(  # type: ignore[no-untyped-call]
        torch.nn.Linear, *weight.shape, bias=has_bias, device=weight.device, dtype=weight.dtype
    )
    identity.weight.copy_(torch.eye(len(weight), device=weight.device))
    if identity.bias is not None:
        identity.bias.zero_()
    twin = copy.copy(attention)
    twin._modules = {"out_proj": identity}
    return twin
