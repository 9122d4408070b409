"""One tensor of a file."""

from functools import cached_property
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from . import _native
from ._options import check_threads

Precision: TypeAlias = Literal["exact", "fast", "int8"]
"""What a product may round its operands to: nothing, 16-bit integers or 8-bit integers."""


class Tensor:
    """A tensor as it lies in its file. Its checksum is checked when it is first read."""

    def __init__(self, entry: _native.Entry) -> None:
        self._entry = entry
        self._is_checked = False

    @property
    def name(self) -> str:
        """Its name in the file."""
        return self._entry.name

    @property
    def shape(self) -> tuple[int, ...]:
        """The dimensions, as if all values were stored."""
        return tuple(self._entry.shape)

    @property
    def codec(self) -> str:
        """The stored type, such as `tcq4`, `f32` or `int64`."""
        return self._entry.codec

    @property
    def nbytes(self) -> int:
        """The bytes that it takes in an `.sbs` file."""
        return self._entry.stored_bytes

    @property
    def transposed(self) -> bool:
        """Whether `pack` transposed it. Its shape and values are then those of the transpose."""
        return self._entry.is_transposed

    @property
    def bias(self) -> NDArray[np.float32] | None:
        """The bias, if this is a block-sparse layer with one."""
        bias = self._entry.bias
        return None if bias is None else np.array(bias, np.float32)

    def numpy(self, *, copy: bool = True) -> NDArray[Any]:
        """The values, in an array of their own. Compressed ones, bf16 and FP8 become float32.

        With `copy=False` it is a read-only view of the file, which nothing may overwrite while the
        view is alive. That raises `Error` for values that have to be decoded.
        """
        entry = self._entry
        if not self._is_checked:
            entry.verify_checksum()
            self._is_checked = True
        if (memory := entry.memory()) is not None:
            view = np.frombuffer(memory, entry.numpy_type).reshape(self.shape)
            return view.copy() if copy else view
        if not copy:
            raise _native.Error(f"{self.codec} values cannot be viewed without decoding them")
        if (strings := entry.strings()) is not None:
            return np.array(strings, object).reshape(self.shape)
        values = np.empty(self.shape, entry.numpy_type)
        entry.decode(values.reshape(-1))
        return values

    def apply(
        self,
        x: ArrayLike,
        *,
        precision: Precision = "exact",
        untransposed: bool | None = None,
        relu: bool = False,
        threads: int | None = None,
    ) -> NDArray[np.float32]:
        """Gives `x @ W.T` in float32, straight from the compressed weights `W`.

        `x` is `[..., cols]`. For a matrix that its model has as `[in, out]`, `untransposed` gives
        the model's `x @ W`; those of GPT-2 are recognised without it. A sparse layer adds its bias,
        and `relu` then replaces negative results with 0. By default there is a thread for each
        core. It raises `Error` if the tensor holds no real numbers, or if `x` does not fit.
        """
        check_threads(threads)
        inputs = np.asarray(x).astype(np.float32, casting="same_kind", copy=False)
        inputs = np.require(np.atleast_1d(inputs), requirements=["C_CONTIGUOUS", "ALIGNED"])
        layer = self._weights.layer(inputs.shape[-1], untransposed, relu, precision)
        y = np.empty((*inputs.shape[:-1], layer.outputs), np.float32)
        layer.apply(inputs, None, y, threads, False)
        return y

    @cached_property
    def _weights(self) -> _native.Weights:
        return self._entry.weights()

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        values = self.numpy(copy=copy is not False)
        if dtype is None or values.dtype == dtype:
            return values
        if copy is False:
            raise _native.Error(f"{self.codec} values cannot be viewed as {np.dtype(dtype)}")
        return values.astype(dtype)

    def __repr__(self) -> str:
        return f"<packmat.Tensor {self.name!r}: {self.codec} {list(self.shape)}>"
