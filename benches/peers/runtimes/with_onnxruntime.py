"""onnxruntime's products: `MatMulNBits`, and its dynamic int8."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnxruntime
from contender import Floats, Quantized
from onnx import TensorProto, helper, numpy_helper

DOMAIN = "com.microsoft"
# It rounds the inputs to bytes.
ACCURACY_LEVEL = 4


class _Session:
    IS_ONE_CALL = True

    def __init__(self, copies: list[Quantized], threads: int) -> None:
        self._outputs = [f"y{index}" for index in range(len(copies))]
        nodes = []
        constants: list[TensorProto] = []
        for output, weights in zip(self._outputs, copies, strict=True):
            operator, operands, attributes = self.node(weights)
            names = [f"{output}.{index}" for index in range(len(operands))]
            constants += map(numpy_helper.from_array, operands, names)
            inputs = ["x", *names]
            nodes.append(helper.make_node(operator, inputs, [output], domain=DOMAIN, **attributes))

        def rows_of(name: str, width: int) -> Any:
            return helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", width])

        rows, cols = copies[0].shape
        outputs = [rows_of(output, rows) for output in self._outputs]
        graph = helper.make_graph(nodes, "products", [rows_of("x", cols)], outputs, constants)
        versions = [helper.make_opsetid("", 21), helper.make_opsetid(DOMAIN, 1)]
        model = helper.make_model(graph, opset_imports=versions, ir_version=10)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        self._session = onnxruntime.InferenceSession(model.SerializeToString(), options)

    def node(self, weights: Quantized) -> tuple[str, list[Any], dict[str, int]]:
        """The operator, its constant operands and its attributes."""
        raise NotImplementedError

    def bind(self, x: Floats, y: Floats) -> Callable[[], object]:
        binding = self._session.io_binding()
        binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
        # It runs the products in an order of its own, so only the last may write to `y`.
        self._unread = np.empty_like(y)
        for output in self._outputs:
            to = y if output == self._outputs[-1] else self._unread
            binding.bind_output(output, "cpu", 0, np.float32, to.shape, to.ctypes.data)
        return lambda: self._session.run_with_iobinding(binding)


class NBits(_Session):
    def node(self, weights: Quantized) -> tuple[str, list[Any], dict[str, int]]:
        rows, cols = weights.shape
        levels = weights.nibbles() if weights.bits == 4 else weights.unsigned()
        attributes = {
            "K": cols,
            "N": rows,
            "bits": weights.bits,
            "block_size": weights.levels.shape[2],
            "accuracy_level": ACCURACY_LEVEL,
        }
        return "MatMulNBits", [levels, weights.scales.ravel()], attributes


class Dynamic(_Session):
    def node(self, weights: Quantized) -> tuple[str, list[Any], dict[str, int]]:
        levels = np.ascontiguousarray(weights.levels.reshape(weights.shape).T)
        return "DynamicQuantizeMatMul", [levels, weights.scales.ravel()], {}
