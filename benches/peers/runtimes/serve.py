"""Times one runtime's products whenever the race asks.

The race writes `weights` and `x` into a folder as raw f32, and reads `decoded` and `y` from it.
Each line of its own is a request, and gets a line back.
"""

import argparse
import importlib
import math
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from contender import Floats, Products, Quantized

BUDGET_SECONDS = 0.005


@dataclass(frozen=True)
class Kind:
    products: str
    bits: int
    # Without one, a row is one group.
    group: int | None
    largest: int

    def quantize(self, weights: Floats) -> Quantized:
        cols = weights.shape[1]
        return Quantized.of(weights, self.bits, math.gcd(self.group or cols, cols), self.largest)


KINDS = {
    "onnxruntime 4 bits in 32": Kind("with_onnxruntime.NBits", 4, 32, 7),
    "onnxruntime 4 bits in 128": Kind("with_onnxruntime.NBits", 4, 128, 7),
    "onnxruntime 8 bits in 128": Kind("with_onnxruntime.NBits", 8, 128, 127),
    # Without VNNI, its sums saturate with wider weights.
    "onnxruntime dynamic int8": Kind("with_onnxruntime.Dynamic", 8, None, 63),
    "OpenVINO 4 bits in 128": Kind("with_openvino.Compressed", 4, 128, 7),
    "OpenVINO 8 bits": Kind("with_openvino.Compressed", 8, None, 127),
    "torch dynamic int8": Kind("with_torch.Dynamic", 8, None, 127),
}


def best_seconds(run: Callable[[], object]) -> float:
    times: list[float] = []
    while len(times) < 2 or sum(times) < BUDGET_SECONDS:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return min(times)


class Server:
    def __init__(self, kind: Kind, weights: Floats, threads: int) -> None:
        module, name = kind.products.split(".")
        self._products: type[Products] = getattr(importlib.import_module(module), name)
        self._threads = threads
        self._built: dict[int, Products] = {}
        self.weights = kind.quantize(weights)
        # An engine would not call from Python, so the cost of a call that computes next to nothing is
        # taken off.
        tiny = self._products([kind.quantize(weights[:16, :32])], threads)
        x, y = np.ones((1, 32), np.float32), np.empty((1, 16), np.float32)
        self._tiny_call = tiny.bind(x, y)
        self._call_seconds = math.inf

    def seconds_per_product(self, x: Floats, y: Floats, distinct: int) -> float:
        """The last of the copies is the matrix itself."""
        if distinct not in self._built:
            copies = [self.weights.copy(index) for index in reversed(range(distinct))]
            self._built[distinct] = self._products(copies, self._threads)
        seconds = best_seconds(self._built[distinct].bind(x, y))
        # The least ever seen: one from a busy moment would take off some of the product's own time.
        self._call_seconds = min(self._call_seconds, best_seconds(self._tiny_call))
        calls = 1 if self._products.IS_ONE_CALL else distinct
        return max(seconds - calls * self._call_seconds, seconds / 2) / distinct


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=KINDS)
    parser.add_argument("folder", type=Path)
    parser.add_argument("cols", type=int)
    parser.add_argument("threads", type=int)
    arguments = parser.parse_args()

    def read(name: str) -> Floats:
        return np.fromfile(arguments.folder / name, np.float32).reshape(-1, arguments.cols)

    server = Server(KINDS[arguments.kind], read("weights"), arguments.threads)
    server.weights.decoded().tofile(arguments.folder / "decoded")
    print(flush=True)
    for distinct in sys.stdin:
        x = read("x")
        y = np.full((len(x), server.weights.shape[0]), np.nan, np.float32)
        seconds = server.seconds_per_product(x, y, int(distinct))
        y.tofile(arguments.folder / "y")
        print(seconds, flush=True)


if __name__ == "__main__":
    main()
