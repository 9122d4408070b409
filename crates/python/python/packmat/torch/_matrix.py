"""Products and look-ups between torch's tensors and a matrix in a file."""

from typing import Any, NoReturn

import torch
from torch.autograd import forward_ad

from .. import _native
from .._tensor import Precision, Tensor

# Without an OpenMP runtime to borrow from, products take as many threads of their own.
_IN_OPENMP = _native.find_openmp(torch._C.__file__)
# The mode that `make_fx` and `torch.export` run a model in.
_RECORDING = torch._C._TorchDispatchModeKey.PROXY


class Matrix:
    """A matrix in a file, or its transpose. Nothing here knows of gradients."""

    def __init__(self, stored: Tensor, precision: Precision, *, is_turned: bool) -> None:
        self.stored = stored
        self.precision = precision
        self.is_turned = is_turned
        self.rows, self.cols = stored.shape[::-1] if is_turned else stored.shape
        self._layer: _native.Linear | None = None
        self._transpose: Matrix | None = None

    def transpose(self) -> "Matrix":
        if self._transpose is None:
            self._transpose = Matrix(self.stored, self.precision, is_turned=not self.is_turned)
        return self._transpose

    def layer(self) -> _native.Linear:
        """It raises `Error` if the file's codec cannot be multiplied this way round."""
        if self._layer is None:
            weights = self.stored._weights.unoriented()
            self._layer = weights.layer(self.cols, self.is_turned, False, self.precision)
        return self._layer

    def linear(self, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        """`x @ self.T + bias`, computed in float32 and given in the type of `x`."""
        _refuse_recording()
        *batch, width = x.shape
        if width != self.cols:
            name = self.stored.name
            raise _native.Error(f"{name!r} takes inputs of {self.cols} values, not {width}")
        x_values = _float32(x)
        y = x_values.new_empty((*batch, self.rows))
        self.layer().apply(
            x_values.numpy(),
            None if bias is None else _float32(bias).numpy(),
            y.numpy(),
            torch.get_num_threads(),
            _IN_OPENMP,
        )
        return y if x.dtype is torch.float32 else y.to(x.dtype)

    def look_up(self, indices: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """`self[indices]`, for indices that are not negative."""
        _refuse_recording()
        if indices.dtype not in (torch.int64, torch.int32):
            raise TypeError(f"the indices of an embedding must be integers, not {indices.dtype}")
        _check_device(indices)
        rows = indices.new_empty((*indices.shape, self.cols), dtype=torch.float32)
        self.layer().look_up_rows(indices.reshape(-1).long().contiguous().numpy(), rows.numpy())
        return rows.to(dtype)

    def decode(self, dtype: torch.dtype) -> torch.Tensor:
        return decode(self.stored, dtype, is_turned=self.is_turned)

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle cannot refer to the map, so it gets the stored bytes."""
        return _unpickle, (self.stored._entry.to_file(), self.precision, self.is_turned)


def _unpickle(file: bytes, precision: Precision, is_turned: bool) -> Matrix:
    store = _native.Store.from_bytes(file)
    [name] = store.names()
    return Matrix(Tensor(store.entry(name)), precision, is_turned=is_turned)


def decode(stored: Tensor, dtype: torch.dtype, *, is_turned: bool) -> torch.Tensor:
    """An ordinary tensor, with memory of its own."""
    values = torch.from_numpy(stored.numpy())
    return (values.T if is_turned else values).to(dtype).contiguous()


def refuse_gradient(*_: object) -> NoReturn:
    raise RuntimeError(
        "a model that packmat has loaded is for inference, and has no gradients; "
        "to train it, load what `packmat.unpack` writes"
    )


def _refuse_recording() -> None:
    """torch does not see what packmat computes, so a recording would give uninitialized memory."""
    if (
        torch._C._get_tracing_state()
        or torch._C._are_functorch_transforms_active()
        or torch._C._get_dispatch_mode(_RECORDING)
        or torch._ops._get_dispatch_mode_pre_dispatch(_RECORDING)  # type: ignore[no-untyped-call]
    ):
        raise RuntimeError(
            "a model that packmat has loaded cannot be traced, exported or transformed; "
            "for that, load what `packmat.unpack` writes"
        )


def _float32(tensor: torch.Tensor) -> torch.Tensor:
    _check_device(tensor)
    # Forward-mode differentiation would take a result without a tangent for a constant.
    if forward_ad._current_level >= 0:
        refuse_gradient()
    if tensor.requires_grad:
        tensor = tensor.detach()
    if tensor.dtype is not torch.float32:
        if not tensor.is_floating_point():
            raise TypeError(f"the inputs of a product must be floats, not {tensor.dtype}")
        tensor = tensor.float()
    return tensor.contiguous()


def _check_device(tensor: torch.Tensor) -> None:
    if not tensor.is_cpu:
        raise RuntimeError(f"packmat computes only on the CPU, but an input is on {tensor.device}")
