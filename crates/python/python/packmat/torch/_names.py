"""From a model's tensors to the names that its checkpoint may have for them."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

# Endings that older checkpoints have, which Transformers renames as it loads them.
_OLDER_ENDINGS = {
    "LayerNorm.weight": "LayerNorm.gamma",
    "LayerNorm.bias": "LayerNorm.beta",
    "parametrizations.weight.original0": "weight_g",
    "parametrizations.weight.original1": "weight_v",
}


@dataclass(frozen=True)
class Place:
    """An attribute that holds a parameter or a buffer."""

    module: torch.nn.Module
    attribute: str
    names: tuple[str, ...]
    """Its name in the model, and then those that a checkpoint may have instead."""


@dataclass(frozen=True)
class Part:
    """A parameter or a buffer. One that is tied has several places."""

    tensor: torch.Tensor
    places: list[Place]

    @property
    def names(self) -> list[str]:
        """Its names in the model, and then those that a checkpoint may have instead."""
        own = [place.names[0] for place in self.places]
        return list(dict.fromkeys([*own, *(name for place in self.places for name in place.names)]))


def parts_of(model: torch.nn.Module) -> list[Part]:
    names_by_tensor: dict[torch.Tensor, list[str]] = {}
    for name, tensor in [
        *model.named_parameters(remove_duplicate=False),
        *model.named_buffers(remove_duplicate=False),
    ]:
        names_by_tensor.setdefault(tensor, []).append(name)
    return [
        Part(tensor, [_place(model, name) for name in names])
        for tensor, names in names_by_tensor.items()
    ]


def _place(model: torch.nn.Module, name: str) -> Place:
    module, _, attribute = name.rpartition(".")
    return Place(model.get_submodule(module), attribute, tuple(_spellings(model, name)))


def _spellings(model: torch.nn.Module, name: str) -> Iterator[str]:
    spellings = [name]
    # A model with a head keeps the rest under this prefix, and either may load the other's file.
    if prefix := getattr(model, "base_model_prefix", ""):
        has_head = hasattr(model, prefix)
        spellings.append(name.removeprefix(f"{prefix}.") if has_head else f"{prefix}.{name}")
    for spelling in spellings:
        yield spelling
        for new, old in _OLDER_ENDINGS.items():
            if spelling.endswith(new):
                yield spelling.removesuffix(new) + old
