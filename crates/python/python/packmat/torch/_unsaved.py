"""Tensors that no checkpoint holds, such as positions and rotary frequencies.

A model computes them as it is made, so one that was made on the meta device has no values for them.
"""

import copy
import operator
import re

import torch

from .._native import Error
from ._names import Part, parts_of


def may_be_unsaved(model: torch.nn.Module, part: Part) -> bool:
    """Whether torch or Transformers loads a checkpoint that lacks `part`."""
    ignored = [
        pattern
        for module in model.modules()
        for pattern in getattr(module, "_keys_to_ignore_on_load_missing", None) or ()
    ]
    name = part.names[0]
    return not _is_persistent(part) or _is_counter(part) or any(re.search(p, name) for p in ignored)


def unsaved_values(model: torch.nn.Module, absent: list[Part]) -> list[tuple[Part, torch.Tensor]]:
    """The values of those of `absent` that need any, as Transformers sets them in a new model."""
    counters = [part for part in absent if _is_counter(part)]
    wanted = [
        part
        for part in absent
        if not _is_counter(part) and (part.tensor.is_meta or _is_persistent(part))
    ]
    values = _initialized(model, wanted)
    if any(map(_is_persistent, wanted)):
        # A model also lets a checkpoint lack the weights that it has yet to be trained for.
        for part, first, second in zip(wanted, values, _initialized(model, wanted), strict=True):
            if _is_persistent(part) and not first.equal(second):
                raise Error(f"the file lacks {part.names[0]!r}, which would get random values")
    zeros = [(part, torch.zeros_like(part.tensor, device="cpu")) for part in counters]
    return [*zip(wanted, values, strict=True), *zeros]


def _is_persistent(part: Part) -> bool:
    place = part.places[0]
    return place.attribute not in place.module._non_persistent_buffers_set


def _is_counter(part: Part) -> bool:
    """That of a BatchNorm, which older checkpoints lack. It plays no part in inference."""
    return part.places[0].attribute == "num_batches_tracked"


def _initialized(model: torch.nn.Module, wanted: list[Part]) -> list[torch.Tensor]:
    """Initializes a copy of `model` whose other tensors are on the meta device.

    That takes no memory for weights, and leaves `model` as it is.
    """
    if not wanted:
        return []
    stand_ins = {id(part.tensor): _blank(part.tensor, "meta") for part in parts_of(model)}
    blanks = [_blank(part.tensor, "cpu") for part in wanted]
    stand_ins |= {id(part.tensor): blank for part, blank in zip(wanted, blanks, strict=True)}
    versions = [blank._version for blank in blanks]

    twin = copy.deepcopy(model, stand_ins)
    for module in twin.modules():
        vars(module).pop("_is_hf_initialized", None)
    for module in twin.modules():
        if callable(initialize := getattr(module, "initialize_weights", None)):
            initialize()

    tensors = [operator.attrgetter(part.names[0])(twin) for part in wanted]
    for part, tensor, blank, version in zip(wanted, tensors, blanks, versions, strict=True):
        if tensor.is_meta or tensor is blank and tensor._version == version:
            if _is_persistent(part):
                raise Error(f"the file lacks {part.names[0]!r}, and the model does not compute it")
            raise Error(
                f"the buffer {part.names[0]!r} is on the meta device, and neither the file nor the "
                "model has values for it; set it before loading, or make the model on the CPU"
            )
    return tensors


def _blank(tensor: torch.Tensor, device: str) -> torch.Tensor:
    zeros = torch.zeros(tensor.shape, dtype=tensor.dtype, device=device)
    return torch.nn.Parameter(zeros, False) if isinstance(tensor, torch.nn.Parameter) else zeros
