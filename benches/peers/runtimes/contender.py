"""What the runtimes have in common: weights in groups, and the interface that the race calls."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Protocol

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]


@dataclass(frozen=True)
class Quantized:
    """Symmetric integers of `[rows, groups, group]`, with a scale for each group."""

    levels: NDArray[np.int8]
    scales: Floats
    bits: int

    @classmethod
    def of(cls, weights: Floats, bits: int, group: int, largest: int) -> "Quantized":
        groups = weights.reshape(len(weights), -1, group)
        scales = (np.abs(groups).max(axis=2, keepdims=True) / largest).astype(np.float32)
        return cls(np.rint(groups / scales).astype(np.int8), scales, bits)

    @property
    def shape(self) -> tuple[int, int]:
        rows, groups, group = self.levels.shape
        return rows, groups * group

    def decoded(self) -> Floats:
        return (self.levels * self.scales).astype(np.float32).reshape(self.shape)

    def copy(self, index: int) -> "Quantized":
        """The first is the same. The others differ, or a runtime might keep only one."""
        return Quantized(np.roll(self.levels, index, 0), np.roll(self.scales, index, 0), self.bits)

    def unsigned(self) -> NDArray[np.uint8]:
        return (self.levels.astype(np.int16) + (1 << self.bits - 1)).astype(np.uint8)

    def nibbles(self) -> NDArray[np.uint8]:
        """Two unsigned levels in each byte, the first one in the low bits."""
        unsigned = self.unsigned()
        return (unsigned[..., ::2] | unsigned[..., 1::2] << 4).astype(np.uint8)


class Products(Protocol):
    """One product for each of some copies of a matrix."""

    # Whether all of them take a single call from Python.
    IS_ONE_CALL: ClassVar[bool]

    def __init__(self, copies: list[Quantized], threads: int) -> None: ...

    def bind(self, x: Floats, y: Floats) -> Callable[[], object]:
        """A call that multiplies `x` with each copy, and leaves the last result in `y`."""
