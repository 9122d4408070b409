"""What stands in a layer's `weight`.

Models do not only call their layers. They ask a weight for its type and shape, index it, and
multiply with it themselves. So it is a tensor without memory, which answers such operations from
the file. For an operation that it does not know, it decodes itself for the moment.
"""

from collections.abc import Callable
from typing import Any, Self

import torch

from .. import _native
from .._watching import note
from ._matrix import Matrix, refuse_gradient
from ._read_only import ReadOnly

aten = torch.ops.aten


class PackedWeight(ReadOnly):
    matrix: Matrix

    def __new__(cls, matrix: Matrix, dtype: torch.dtype) -> Self:
        # A view of an ordinary tensor must be an ordinary one, even under `inference_mode`.
        with torch.inference_mode(False):
            weight = torch.Tensor._make_wrapper_subclass(
                cls, (matrix.rows, matrix.cols), dtype=dtype, device=torch.device("cpu")
            )
        weight.matrix = matrix
        weight.name_in_file = matrix.stored.name
        weight.forbid_raw_access()
        return weight

    def decode(self) -> torch.Tensor:
        return self.matrix.decode(self.dtype)

    @classmethod
    def shortcut(cls, operation: Any, args: Any, kwargs: Any) -> Any:
        known = _SHORTCUTS.get(operation)
        return known(*args, **kwargs) if known else NotImplemented

    def decode_for(self, operation: Any) -> torch.Tensor:
        note(f"{self.name_in_file!r} is decoded whole for each {operation}, which is slow")
        return self.decode()

    @property
    def data(self) -> torch.Tensor:
        return _alias(self)

    @data.setter
    def data(self, new: torch.Tensor) -> None:
        """`Module.to` assigns a converted weight. Any other tensor would be ignored."""
        if not isinstance(new, PackedWeight) or new.matrix is not self.matrix:
            self.refuse_change()
        vars(torch._C.TensorBase)["data"].__set__(self, new)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        copy = _alias(self)
        is_parameter = isinstance(self, torch.nn.Parameter)
        return as_parameter(copy, self.requires_grad) if is_parameter else copy

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A pickled model stays packed. A `state_dict()` gets the values, so that torch can load it."""
        if not isinstance(self, torch.nn.Parameter):
            return super().__reduce_ex__(protocol)
        return _unpickle, (type(self), self.matrix, self.dtype, self.requires_grad)

    def __repr__(self, *, tensor_contents: Any = None) -> Any:  # type: ignore[override]
        return f"PackedWeight({self.matrix.stored.codec}, {list(self.shape)})"


class AttentionWeight(PackedWeight):
    """The output matrix of torch's own `MultiheadAttention`.

    That and the Transformer layers around it have fused kernels, for which all their matrices would
    be decoded. They do without those if this weight has a `__torch_function__`.
    """

    @classmethod
    def __torch_function__(  # type: ignore[override]
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **(kwargs or {}))


def as_parameter(weight: PackedWeight, requires_grad: bool) -> torch.nn.Parameter:
    parameter = torch.nn.Parameter(weight, requires_grad)
    if requires_grad:
        parameter.register_hook(refuse_gradient)  # type: ignore[no-untyped-call]
    return parameter


def _unpickle(
    kind: type[PackedWeight], matrix: Matrix, dtype: torch.dtype, requires_grad: bool
) -> torch.nn.Parameter:
    return as_parameter(kind(matrix, dtype), requires_grad)


def _alias(weight: PackedWeight, **_: object) -> PackedWeight:
    return type(weight)(weight.matrix, weight.dtype)


def _convert(
    weight: PackedWeight,
    dtype: torch.dtype | None = None,
    device: torch.device | None = None,
    **_: object,
) -> Any:
    if device is not None and device.type != "cpu":
        raise RuntimeError(f"packmat computes only on the CPU, so a model cannot move to {device}")
    dtype = dtype or weight.dtype
    return type(weight)(weight.matrix, dtype) if dtype.is_floating_point else NotImplemented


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


def _select(weight: PackedWeight, dim: int, index: int | slice | torch.Tensor | None) -> Any:
    if dim % 2:
        return NotImplemented
    # torch itself resolves negative indices, slices and masks.
    return _embed(weight, torch.arange(len(weight), device="cpu")[index])


def _index(weight: PackedWeight, indices: list[torch.Tensor | None]) -> Any:
    return _select(weight, 0, indices[0]) if len(indices) == 1 else NotImplemented


def _slice(
    weight: PackedWeight,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> Any:
    return _select(weight, dim, slice(start, end, step))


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
    aten.select.int: _select,
}
