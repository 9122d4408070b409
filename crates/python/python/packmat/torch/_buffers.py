"""Buffers that no checkpoint holds, such as positions and rotary frequencies.

A model computes them as it is made, so one that was made on the meta device has no values for them.
"""

import copy

import torch

from .._native import Error
from ._names import Part, parts_of


def computed_buffers(model: torch.nn.Module, wanted: list[Part]) -> list[torch.Tensor]:
    """The values of `wanted`, which Transformers sets when it initializes a model.

    That happens in a copy whose other tensors are on the meta device, so it takes no memory for
    weights and leaves `model` as it is.
    """
    if not wanted:
        return []
    stand_ins = {id(part.tensor): _on_meta(part.tensor) for part in parts_of(model)}
    blanks = [torch.zeros_like(part.tensor, device="cpu") for part in wanted]
    stand_ins |= {id(part.tensor): blank for part, blank in zip(wanted, blanks, strict=True)}
    versions = [blank._version for blank in blanks]

    twin = copy.deepcopy(model, stand_ins)
    for module in twin.modules():
        vars(module).pop("_is_hf_initialized", None)
    for module in twin.modules():
        if callable(initialize := getattr(module, "initialize_weights", None)):
            initialize()

    buffers = [twin.get_buffer(part.names[0]) for part in wanted]
    for part, buffer, blank, version in zip(wanted, buffers, blanks, versions, strict=True):
        if buffer.is_meta or buffer is blank and buffer._version == version:
            raise Error(
                f"the buffer {part.names[0]!r} is on the meta device, and neither the file nor the "
                "model has values for it; set it before loading, or make the model on the CPU"
            )
    return buffers


def _on_meta(tensor: torch.Tensor) -> torch.Tensor:
    empty = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    return torch.nn.Parameter(empty, False) if isinstance(tensor, torch.nn.Parameter) else empty
