"""Writes the statistics that `packmat pack --calibration` takes, for a BERT that onnxruntime runs.

`cargo xtask bench-encoder` runs this.
"""

import argparse
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from safetensors.numpy import save_file

from race import model_inputs, read_sentences


def inputs_of_matrices(model: onnx.ModelProto) -> dict[str, str]:
    """For each matrix, under its name in the checkpoint: the value that it is multiplied with."""
    weights = {tensor.name for tensor in model.graph.initializer}
    return {
        node.name.removesuffix("/MatMul").strip("/").replace("/", ".") + ".weight": node.input[0]
        for node in model.graph.node
        if node.op_type == "MatMul" and node.input[1] in weights
    }


def main() -> None:
    parser = argparse.ArgumentParser()
    for name in ["text", "export", "tokenizer", "output"]:
        parser.add_argument(name, type=Path)
    arguments = parser.parse_args()

    model = onnx.load(arguments.export)
    inputs = inputs_of_matrices(model)
    watched = sorted(set(inputs.values()))
    for value in watched:
        model.graph.output.add().name = value
    session = onnxruntime.InferenceSession(model.SerializeToString())

    sentences = read_sentences(arguments.text, arguments.tokenizer)
    sums = dict.fromkeys(watched, np.zeros(1, dtype=np.float32))
    for ids in sentences:
        for value, [x] in zip(watched, session.run(watched, model_inputs([ids])), strict=True):
            sums[value] = sums[value] + x.T @ x
    tokens = sum(len(ids) for ids in sentences)
    save_file({matrix: sums[value] / tokens for matrix, value in inputs.items()}, arguments.output)


if __name__ == "__main__":
    main()
