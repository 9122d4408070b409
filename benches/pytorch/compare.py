"""Compares packmat with torch on whole models, through Transformers' own code.

`cargo xtask bench-torch` runs this.
"""

import argparse
import statistics
import tempfile
import time
from itertools import islice
from pathlib import Path

import torch
import transformers

import packmat.torch
from contenders import Contender, contenders
from subjects import SUBJECTS, Batch, Subject

TURNS = 11


def divergences(subject: Subject, field: list[Contender], batches: list[Batch]) -> list[float]:
    found: list[list[torch.Tensor]] = [[] for _ in field]
    for batch in batches:
        exact = subject.outputs(subject.exact, batch)
        for contender, parts in zip(field, found, strict=True):
            parts.append(subject.divergences(exact, subject.outputs(contender.model, batch)))
    return [abs(torch.cat(parts).mean().item()) for parts in found]


def speeds(subject: Subject, field: list[Contender], batch: Batch) -> list[float]:
    found: list[list[float]] = [[] for _ in field]
    for _ in range(TURNS):
        for contender, rates in zip(field, found, strict=True):
            start = time.perf_counter()
            made = subject.work(contender.model, batch)
            rates.append(made / (time.perf_counter() - start))
    return [statistics.median(rates) for rates in found]


def print_rows(subject: Subject, text: str, calibration_text: str, folder: Path) -> None:
    moments = folder / "statistics.safetensors"
    seen = islice(subject.batches(calibration_text), subject.calibration_batches)
    packmat.torch.calibrate(subject.exact, list(seen), moments)
    field = list(contenders(subject, moments, folder))
    judged = list(islice(subject.batches(text), subject.judged_batches))
    # One of typical length.
    timed = sorted(judged, key=lambda batch: next(iter(batch.values())).numel())[len(judged) // 2]

    with torch.no_grad():
        rates = speeds(subject, field, timed)
        errors = divergences(subject, field, judged)
    for contender, rate, error in zip(field, rates, errors, strict=True):
        cells = [
            subject.name,
            contender.name,
            f"{contender.file.stat().st_size / 1e6:.0f}",
            f"{rate:.1f} {subject.unit}",
            f"{rate / rates[0]:.2f}",
            f"{error:.5f}",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("text", type=Path)
    parser.add_argument("calibration_text", type=Path)
    parser.add_argument("models", nargs="*", help=", ".join(SUBJECTS))
    arguments = parser.parse_args()
    if unknown := set(arguments.models) - set(SUBJECTS):
        parser.error(f"the models are {', '.join(SUBJECTS)}, not {', '.join(unknown)}")
    text = arguments.text.read_text(encoding="utf-8-sig")
    calibration_text = arguments.calibration_text.read_text(encoding="utf-8-sig")

    transformers.logging.set_verbosity_error()
    print(
        f"torch {torch.__version__}, Transformers {transformers.__version__}, "
        f"{torch.get_num_threads()} threads\n"
    )
    print("| Model | Weights | File, MB | Speed, per second | Against f32 | Divergence |")
    print("|" + " --- |" * 6)
    for name in arguments.models or SUBJECTS:
        with tempfile.TemporaryDirectory() as folder:
            print_rows(SUBJECTS[name](), text, calibration_text, Path(folder))


if __name__ == "__main__":
    main()
