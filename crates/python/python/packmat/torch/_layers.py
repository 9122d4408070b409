"""Layers that compute on a packed weight.

torch's own would reach the same kernels through `PackedWeight`, but by a route that takes longer
than a small product does.
"""

from collections.abc import Callable
from typing import Any

import torch

from ._matrix import Matrix, refuse_gradient
from ._weight import PackedWeight


class PackedLinear(torch.nn.Linear):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        weight = self.weight
        if not isinstance(weight, PackedWeight):
            return super().forward(input)
        return _without_gradient(weight.matrix.linear, weight, input, self.bias)


class PackedConv1D(torch.nn.Module):
    """Transformers' `Conv1D`, which is a linear layer with a weight of `[in, out]`."""

    weight: torch.Tensor
    bias: torch.Tensor

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        weight = self.weight
        if not isinstance(weight, PackedWeight):
            return torch.nn.functional.linear(x, weight.T, self.bias)
        return _without_gradient(weight.matrix.transpose().linear, weight, x, self.bias)

    def extra_repr(self) -> str:
        inputs, outputs = self.weight.shape
        return f"nf={outputs}, nx={inputs}"


class PackedEmbedding(torch.nn.Embedding):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        weight = self.weight
        if not isinstance(weight, PackedWeight):
            return super().forward(input)
        return _without_gradient(weight.matrix.look_up, weight, input, weight.dtype)


def is_conv1d(module: torch.nn.Module) -> bool:
    """By name, so that Transformers need not be installed."""
    named = any(kind.__name__ == "Conv1D" for kind in type(module).__mro__)
    return named and hasattr(module, "nf") or isinstance(module, PackedConv1D)


def multiplies(module: torch.nn.Module) -> bool:
    return isinstance(module, torch.nn.Linear) or is_conv1d(module)


def ends_attention(module: torch.nn.Module) -> bool:
    """Whether it is the `out_proj` of torch's `MultiheadAttention`, which has a class for that."""
    return isinstance(module, torch.nn.modules.linear.NonDynamicallyQuantizableLinear)


def takes_packed_weight(module: torch.nn.Module) -> bool:
    # With `max_norm`, an embedding writes to its weight.
    return multiplies(module) or isinstance(module, torch.nn.Embedding) and module.max_norm is None


def matrix_as_used(module: torch.nn.Module, matrix: Matrix) -> Matrix:
    """The matrix whose rows are the outputs of `module`, given that of its weight."""
    return matrix.transpose() if is_conv1d(module) else matrix


def convert(module: torch.nn.Module) -> None:
    """Changes the class of `module`, so that its hooks and all references to it stay.

    A subclass keeps its own, since it may do more.
    """
    if type(module) is torch.nn.Linear:
        module.__class__ = PackedLinear
    elif type(module) is torch.nn.Embedding:
        module.__class__ = PackedEmbedding
    elif type(module).__name__ == "Conv1D" and type(module).__module__.startswith("transformers."):
        module.__class__ = PackedConv1D


def _without_gradient(
    compute: Callable[..., torch.Tensor], weight: PackedWeight, *operands: object
) -> torch.Tensor:
    if not torch.is_grad_enabled():
        return compute(*operands)
    result: torch.Tensor = _NoGradient.apply(compute, weight, *operands)
    return result


class _NoGradient(torch.autograd.Function):
    """Lets a forward pass run with gradients enabled, and objects only when one is asked for."""

    @staticmethod
    def forward(
        context: Any, compute: Callable[..., torch.Tensor], weight: PackedWeight, *operands: object
    ) -> torch.Tensor:
        return compute(*operands)

    @staticmethod
    def backward(context: Any, *gradients: Any) -> None:
        refuse_gradient()
