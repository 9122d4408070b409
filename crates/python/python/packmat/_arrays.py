"""Arrays of NumPy and tensors of torch, as the native half takes them."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from . import _native
from ._tensor import Tensor


@dataclass(frozen=True)
class Array:
    name: str
    dtype: str
    shape: tuple[int, ...]
    data: NDArray[np.uint8]


@dataclass(frozen=True)
class Stored:
    """A tensor of an open file, which has more to it than its values."""

    name: str
    entry: _native.Entry


Given: TypeAlias = Array | Stored


def lend(arrays: Mapping[str, ArrayLike]) -> list[Given]:
    """Only those are copied that are not contiguous, little-endian and on the CPU."""
    return [_lend(name, values) for name, values in arrays.items()]


def _lend(name: str, values: Any) -> Given:
    if not isinstance(name, str):
        raise TypeError(f"a tensor's name must be a str, not {name!r}")
    if isinstance(values, Tensor):
        return Stored(name, values._entry)
    # Whoever has a tensor of torch has imported it.
    torch = sys.modules.get("torch")
    if torch and isinstance(values, torch.Tensor):
        dtype = str(values.dtype).removeprefix("torch.")
        data = values.detach().cpu().contiguous().view(-1).view(torch.uint8)
        return Array(name, dtype, tuple(values.shape), data.numpy())
    array = np.asarray(values)
    if array.dtype.hasobject:
        raise TypeError(f"tensor {name!r} is a {type(values).__name__}, and no array of numbers")
    flat = np.ascontiguousarray(array, array.dtype.newbyteorder("<")).reshape(-1)
    return Array(name, array.dtype.name, array.shape, flat.view(np.uint8))
