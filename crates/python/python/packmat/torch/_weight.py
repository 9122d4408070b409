"""What stands in a layer's `weight`.

Models do not only call their layers. They ask a weight for its type and shape, index it, and
multiply with it themselves. So it is a tensor without memory, which answers such operations from
the file. For an operation that it does not know, it decodes itself for the moment.
"""

from collections.abc import Callable
from typing import Any, NoReturn, Self

import torch

from .. import _native
from .._watching import note
from ._matrix import Matrix

aten = torch.ops.aten


class PackedWeight(torch.Tensor):
    matrix: Matrix

    # Only `__torch_dispatch__` is wanted, so that `dtype` and `shape` cost what they usually do.
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, matrix: Matrix, dtype: torch.dtype) -> Self:
        # A view of an ordinary tensor must be an ordinary one, even under `inference_mode`.
        with torch.inference_mode(False):
            weight = torch.Tensor._make_wrapper_subclass(
                cls, (matrix.rows, matrix.cols), dtype=dtype, device=torch.device("cpu")
            )
        weight.matrix = matrix
        return weight

    def decode(self) -> torch.Tensor:
        return self.matrix.decode(self.dtype)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operation: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if operation in _SHORTCUTS:
            result = _SHORTCUTS[operation](*args, **kwargs)
        else:
            # Under `inference_mode`, operations such as `linear` arrive here whole.
            result = operation.decompose(*args, **kwargs)
        return _on_decoded(operation, args, kwargs) if result is NotImplemented else result

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        _refuse_change(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        copy = _alias(self)
        is_parameter = isinstance(self, torch.nn.Parameter)
        return as_parameter(copy, self.requires_grad) if is_parameter else copy

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A pickle cannot refer to the map, so it gets the values."""
        values = self.decode()
        if isinstance(self, torch.nn.Parameter):
            values = torch.nn.Parameter(values, self.requires_grad)
        return values.__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    def __repr__(self, *, tensor_contents: Any = None) -> Any:
        return f"PackedWeight({self.matrix.stored.codec}, {list(self.shape)})"


def as_parameter(weight: PackedWeight, requires_grad: bool) -> torch.nn.Parameter:
    parameter = torch.nn.Parameter(weight, requires_grad)
    if requires_grad:
        parameter.register_hook(refuse_gradient)  # type: ignore[no-untyped-call]
    return parameter


def refuse_gradient(*_: object) -> NoReturn:
    raise RuntimeError(
        "a model that packmat has loaded is for inference, and has no gradients; "
        "to train it, load what `packmat.unpack` writes"
    )


def _refuse_change(weight: PackedWeight) -> NoReturn:
    raise RuntimeError(
        f"{weight.matrix.stored.name!r} lies in a packed file, and cannot be changed"
    )


def _on_decoded(operation: Any, args: Any, kwargs: Any) -> Any:
    def decoded(value: Any, parameter: Any) -> Any:
        if isinstance(value, list | tuple):
            return [decoded(item, parameter) for item in value]
        if not isinstance(value, PackedWeight):
            return value
        if parameter.alias_info and parameter.alias_info.is_write:
            _refuse_change(value)
        note(f"{value.matrix.stored.name!r} is decoded whole for each {operation}, which is slow")
        return value.decode()

    parameters = operation._schema.arguments
    by_name = {parameter.name: parameter for parameter in parameters}
    return operation(
        *map(decoded, args, parameters),
        **{name: decoded(value, by_name[name]) for name, value in kwargs.items()},
    )


def _alias(weight: PackedWeight, **_: object) -> PackedWeight:
    return PackedWeight(weight.matrix, weight.dtype)


def _convert(
    weight: PackedWeight,
    dtype: torch.dtype | None = None,
    device: torch.device | None = None,
    **_: object,
) -> Any:
    if device is not None and device.type != "cpu":
        raise RuntimeError(f"packmat computes only on the CPU, so a model cannot move to {device}")
    dtype = dtype or weight.dtype
    return PackedWeight(weight.matrix, dtype) if dtype.is_floating_point else NotImplemented


def _permute(weight: PackedWeight, dims: list[int]) -> PackedWeight:
    return _transpose(weight, dims[0], 0)


def _transpose(weight: PackedWeight, first: int = 0, second: int = 1) -> PackedWeight:
    is_same_axis = first % 2 == second % 2
    return _alias(weight) if is_same_axis else PackedWeight(weight.matrix.transpose(), weight.dtype)


def _can_multiply(matrix: Matrix) -> bool:
    try:
        matrix.layer()
    except _native.Error:
        return False
    return True


def _multiply(x: torch.Tensor, weight: torch.Tensor) -> Any:
    if isinstance(x, PackedWeight) or not isinstance(weight, PackedWeight):
        return NotImplemented
    matrix = weight.matrix.transpose()
    return matrix.linear(x, None) if _can_multiply(matrix) else NotImplemented


def _add_product(
    bias: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, beta: float = 1, alpha: float = 1
) -> Any:
    product = _multiply(x, weight) if beta == alpha == 1 else NotImplemented
    return product if product is NotImplemented else product.add_(bias)


def _embed(weight: PackedWeight, indices: torch.Tensor, *_: object) -> Any:
    if not _can_multiply(weight.matrix):
        return NotImplemented
    return weight.matrix.look_up(indices, weight.dtype)


def _index(weight: PackedWeight, indices: list[torch.Tensor | None]) -> Any:
    if len(indices) != 1:
        return NotImplemented
    # torch itself resolves negative indices and masks.
    return _embed(weight, torch.arange(len(weight), device="cpu")[indices[0]])


def _slice(
    weight: PackedWeight,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> Any:
    if dim % 2:
        return NotImplemented
    return _embed(weight, torch.arange(len(weight), device="cpu")[start:end:step])


# Each gives NotImplemented for what it cannot do from the file.
_SHORTCUTS: dict[Any, Callable[..., Any]] = {
    aten.alias.default: _alias,
    aten.detach.default: _alias,
    aten._to_copy.default: _convert,
    aten.t.default: _transpose,
    aten.transpose.int: _transpose,
    aten.permute.default: _permute,
    aten.mm.default: _multiply,
    aten.addmm.default: _add_product,
    aten.embedding.default: _embed,
    aten.index.Tensor: _index,
    aten.slice.Tensor: _slice,
}
