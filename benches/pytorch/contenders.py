"""One model in each of the forms that race."""

import copy
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch.ao import quantization
from transformers.pytorch_utils import Conv1D

import packmat
import packmat.torch
from subjects import Model, Subject

# Each codec with the precisions that it runs at.
CODECS: dict[str, list[packmat.Precision]] = {
    "f32": ["exact"],
    "i8": ["exact", "int8"],
    "nuq": ["int8"],
    "tcq4": ["int8"],
}
CALIBRATED = ["nuq", "tcq4"]


class Contender(NamedTuple):
    name: str
    model: Model
    file: Path


def contenders(subject: Subject, statistics: Path, folder: Path) -> Iterator[Contender]:
    yield Contender("torch, f32", subject.exact, Path(subject.folder, "model.safetensors"))

    quantized = in_torchs_8_bits(subject.exact)
    file = folder / "quantized.pt"
    torch.save(quantized.state_dict(), file)
    yield Contender("torch, dynamic int8", quantized, file)

    for codec, precisions in CODECS.items():
        file = folder / f"{codec}.sbs"
        calibration = statistics if codec in CALIBRATED else None
        packmat.pack(subject.folder, file, codec=codec, calibration=calibration)
        for precision in precisions:
            yield Contender(f"`{codec}`, {precision}", packed(subject, file, precision), file)


def packed(subject: Subject, file: Path, precision: packmat.Precision) -> Model:
    with torch.device("meta"):
        model = subject.model_class.from_config(subject.exact.config)
    return packmat.torch.load(model, file, precision=precision)


def in_torchs_8_bits(exact: Model) -> Model:
    """torch quantizes only `Linear` layers, so GPT-2's are made into those first."""
    model = copy.deepcopy(exact)
    for name, module in list(model.named_modules()):
        if isinstance(module, Conv1D):
            linear = torch.nn.Linear(module.nx, module.nf)
            linear.load_state_dict({"weight": module.weight.T, "bias": module.bias})
            model.set_submodule(name, linear)
    settings = {torch.nn.Linear: quantization.per_channel_dynamic_qconfig}
    return quantization.quantize_dynamic(model, settings)  # type: ignore[no-untyped-call]
