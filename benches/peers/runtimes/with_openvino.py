"""OpenVINO's products with compressed weights, and inputs that are rounded in groups."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import openvino
from contender import Floats, Quantized
from openvino import opset13 as operators

INPUT_GROUP = 128


def _decompressed(weights: Quantized) -> Any:
    """The pattern that its compiler fuses into the product."""
    is_narrow = weights.bits == 4
    kind = openvino.Type.u4 if is_narrow else openvino.Type.u8
    stored = openvino.Tensor(kind, openvino.Shape(list(weights.levels.shape)))
    stored.data.ravel()[:] = (weights.nibbles() if is_narrow else weights.unsigned()).ravel()
    zero = operators.constant(np.full([1, 1, 1], 1 << weights.bits - 1, np.uint8))
    levels, zero = (
        operators.convert(integers, np.float16) for integers in (openvino.op.Constant(stored), zero)
    )
    scaled = operators.multiply(operators.subtract(levels, zero), weights.scales.astype(np.float16))
    return operators.convert(operators.reshape(scaled, list(weights.shape), False), np.float32)


class Compressed:
    IS_ONE_CALL = True

    def __init__(self, copies: list[Quantized], threads: int) -> None:
        _, cols = copies[0].shape
        x = operators.parameter([-1, cols], np.float32)
        outputs = [operators.matmul(x, _decompressed(weights), False, True) for weights in copies]
        settings = {
            "INFERENCE_NUM_THREADS": threads,
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_PRECISION_HINT": "f32",
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": math.gcd(INPUT_GROUP, cols),
        }
        model = openvino.Core().compile_model(openvino.Model(outputs, [x]), "CPU", settings)
        self._request = model.create_infer_request()
        self._count = len(copies)

    def bind(self, x: Floats, y: Floats) -> Callable[[], object]:
        self._request.set_input_tensor(openvino.Tensor(x, shared_memory=True))
        for index in range(self._count):
            self._request.set_output_tensor(index, openvino.Tensor(y, shared_memory=True))

        def run() -> None:
            # `infer` would also wrap every output in an array.
            self._request.start_async()
            self._request.wait()

        return run
