"""Times onnxruntime and packmat on one sentence encoder, in turns and on one thread.

`cargo xtask bench-encoder` runs this.
"""

import argparse
import json
import math
import re
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnxruntime
from numpy.typing import NDArray
from onnxruntime.quantization import quantize_dynamic
from tokenizers import Tokenizer

# Sentences, and the tokens of each.
SHAPES = [(1, 16), (32, 32), (4, 256)]
JUDGED_SENTENCES = 64
TURNS = 20
SECONDS_IN_A_TURN = 0.05


class Answer(NamedTuple):
    embeddings: NDArray[np.float32]
    seconds: float


# It takes the token ids of sentences that are equally long.
Contender = Callable[[list[list[int]]], Answer]


def read_sentences(text_file: Path, tokenizer_file: Path) -> list[list[int]]:
    tokenizer = Tokenizer.from_file(str(tokenizer_file))
    tokenizer.no_padding()
    tokenizer.enable_truncation(256)
    text = text_file.read_text(encoding="utf-8-sig")
    return [tokenizer.encode(part).ids for part in re.split(r"(?<=[.!?])\s+", text)]


def model_inputs(sentences: list[list[int]]) -> dict[str, NDArray[np.int64]]:
    ids = np.array(sentences, dtype=np.int64)
    return {
        "input_ids": ids,
        "attention_mask": np.ones_like(ids),
        "token_type_ids": np.zeros_like(ids),
    }


def in_onnxruntime(model: Path) -> Contender:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])

    def embed(sentences: list[list[int]]) -> Answer:
        inputs = model_inputs(sentences)
        start = time.perf_counter()
        sums = session.run(None, inputs)[0].sum(axis=1)
        embeddings = sums / np.linalg.norm(sums, axis=1, keepdims=True)
        return Answer(embeddings, time.perf_counter() - start)

    return embed


def in_packmat(server: Path, model: Path) -> Contender:
    # It ends when its input does.
    process = subprocess.Popen(
        [server, model], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    )

    def embed(sentences: list[list[int]]) -> Answer:
        assert process.stdin and process.stdout
        print(json.dumps(sentences), file=process.stdin, flush=True)
        reply = json.loads(process.stdout.readline())
        return Answer(np.array(reply["embeddings"], dtype=np.float32), reply["seconds"])

    return embed


def worst_cosine(contender: Contender, exact: Contender, sentences: list[list[int]]) -> float:
    return min(
        float(contender([ids]).embeddings[0] @ exact([ids]).embeddings[0]) for ids in sentences
    )


def least_seconds(contenders: dict[str, Contender], batch: list[list[int]]) -> dict[str, float]:
    least = dict.fromkeys(contenders, math.inf)
    for _ in range(TURNS):
        for name, contender in contenders.items():
            spent = 0.0
            while spent < SECONDS_IN_A_TURN:
                seconds = contender(batch).seconds
                least[name] = min(least[name], seconds)
                spent += seconds
    return least


def main() -> None:
    parser = argparse.ArgumentParser()
    for name in ["text", "export", "tokenizer", "server"]:
        parser.add_argument(name, type=Path)
    parser.add_argument("packed", type=Path, nargs="+")
    arguments = parser.parse_args()

    sentences = read_sentences(arguments.text, arguments.tokenizer)
    tokens = [token for sentence in sentences for token in sentence]
    most_tokens = max(count * length for count, length in SHAPES)
    if len(sentences) < JUDGED_SENTENCES or len(tokens) < most_tokens:
        parser.error(f"the text needs {JUDGED_SENTENCES} sentences and {most_tokens} tokens")

    exact = in_onnxruntime(arguments.export)
    contenders = {"onnxruntime, f32": exact}
    with tempfile.TemporaryDirectory() as folder:
        quantized = Path(folder) / "int8.onnx"
        quantize_dynamic(arguments.export, quantized, per_channel=True)
        contenders["onnxruntime, dynamic int8"] = in_onnxruntime(quantized)
    for packed in arguments.packed:
        contenders[f"packmat, {packed.stem}"] = in_packmat(arguments.server, packed)

    times = [
        least_seconds(contenders, [tokens[at * length :][:length] for at in range(count)])
        for count, length in SHAPES
    ]
    titles = [f"{count}×{length} tokens, ms" for count, length in SHAPES]
    print(f"onnxruntime {onnxruntime.__version__}\n")
    print(f"| Contender | Worst cosine | {' | '.join(titles)} |")
    print("|" + " --- |" * (2 + len(SHAPES)))
    for name, contender in contenders.items():
        cosine = worst_cosine(contender, exact, sentences[:JUDGED_SENTENCES])
        cells = " | ".join(f"{1000 * seconds[name]:.4g}" for seconds in times)
        print(f"| {name} | {cosine:.4f} | {cells} |")


if __name__ == "__main__":
    main()
