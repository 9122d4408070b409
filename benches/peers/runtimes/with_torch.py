"""torch's dynamic int8, as `quantize_dynamic` runs a linear layer."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from contender import Floats, Quantized


def _packed(weights: Quantized) -> Any:
    scales = torch.from_numpy(weights.scales.ravel()).double()
    zeros = torch.zeros(len(scales), dtype=torch.int64)
    with warnings.catch_warnings(action="ignore"):
        values = torch.from_numpy(weights.decoded())
        levels = torch.quantize_per_channel(values, scales, zeros, 0, torch.qint8)
    return torch.ops.quantized.linear_prepack(levels, None)


class Dynamic:
    IS_ONE_CALL = False

    def __init__(self, copies: list[Quantized], threads: int) -> None:
        torch.set_num_threads(threads)
        self._copies = [_packed(weights) for weights in copies]

    def bind(self, x: Floats, y: Floats) -> Callable[[], object]:
        inputs = torch.from_numpy(x)
        linear = torch.ops.quantized.linear_dynamic.default
        y[:] = linear(inputs, self._copies[-1], True).numpy()

        def run() -> None:
            for weights in self._copies:
                linear(inputs, weights, True)

        return run
