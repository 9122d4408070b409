"""Putting a file's tensors into a model."""

import json
import re
from typing import Any, TypeVar

import torch

from .._model import Model, open
from .._native import Error
from .._options import Path
from .._tensor import Precision, Tensor
from .._watching import Watcher, note, progress_bar
from . import _layers
from ._matrix import Matrix, decode
from ._names import Part, Place, parts_of
from ._unsaved import may_be_unsaved, unsaved_values
from ._weight import AttentionWeight, PackedWeight, as_parameter

AnyModule = TypeVar("AnyModule", bound=torch.nn.Module)

_MEGABYTES_WORTH_A_NOTE = 50


def load(
    model: AnyModule,
    path: Path,
    *,
    precision: Precision = "exact",
    no_map: bool = False,
    progress: bool | None = None,
) -> AnyModule:
    """Makes `model` run on the file at `path`, for inference on the CPU, and returns it.

    Its `Linear`, `Conv1D` and `Embedding` layers then compute on the mapped file, with torch's
    threads. Make the model under `torch.device("meta")`, and their float weights never exist. All
    other tensors are decoded. As after `from_pretrained`, tied weights stay tied unless the file
    has different values for them, and the model is in evaluation mode and has the file's
    `generation_config.json`.

    Nothing may overwrite the file meanwhile, unless `no_map=True`: see `packmat.open`.
    It raises `Error` if a tensor is missing or does not fit, and leaves the model as it was.
    """
    with Watcher("load") as watcher:
        store = open(path, no_map=no_map)._store
        file = Model(store.as_transformers_has_it(torch.get_num_threads(), watcher))
    found: list[tuple[Part, Tensor]] = []
    absent: list[Part] = []
    for part in parts_of(model):
        if stored_parts := _stored_parts(part, file):
            found += stored_parts
        else:
            absent.append(part)
    _check_none_is_needed(model, absent, path)

    # Tensors that are made under `inference_mode` could not be used outside of it.
    with torch.inference_mode(False), torch.device("cpu"):
        with progress_bar("load", progress, iterable=found, unit=" tensors") as each:
            new = [(part, _replacement(part, stored, precision)) for part, stored in each]
        new += unsaved_values(model, absent)
    _note_unused(model, file.keys() - {name for part, _ in found for name in part.names})
    _note_turned(new)
    _note_decoded(new)

    if generation_config := _generation_config(model, file, path):
        model.generation_config = generation_config
    for part, tensor in new:
        for place in part.places:
            setattr(place.module, place.attribute, tensor)
            if isinstance(tensor, PackedWeight):
                _layers.convert(place.module)
    return model.eval()


def _stored_parts(part: Part, file: Model) -> list[tuple[Part, Tensor]]:
    """The file's tensor for `part`, or several if the model ties what the file has apart."""
    own = [next((name for name in place.names if name in file), None) for place in part.places]
    places_by_name: dict[str, list[Place]] = {}
    for name, place in zip(
        file._store.tensors_of_tied_places(own) or (), part.places, strict=False
    ):
        places_by_name.setdefault(name, []).append(place)
    return [(Part(part.tensor, places), file[name]) for name, places in places_by_name.items()]


def _check_none_is_needed(model: torch.nn.Module, absent: list[Part], path: Path) -> None:
    if missing := [part.names[0] for part in absent if not may_be_unsaved(model, part)]:
        raise Error(
            f"{path}: it lacks {_some(missing)}; if the model has other names than its checkpoint, "
            "pack its `state_dict()` or what `save_pretrained(save_original_format=False)` writes"
        )


def _replacement(part: Part, stored: Tensor, precision: Precision) -> torch.Tensor:
    old = part.tensor
    shape = stored.shape[::-1] if stored.transposed else stored.shape
    if shape != old.shape:
        raise Error(f"{stored.name!r} is {list(shape)}, but the model needs {list(old.shape)}")

    layers = [
        place.module
        for place in part.places
        if place.attribute == "weight" and _layers.takes_packed_weight(place.module)
    ]
    if layers and old.dim() == 2 and old.is_floating_point():
        matrix = Matrix(stored, precision, is_turned=stored.transposed)
        for layer in layers:
            # What is wrong with it should show now, and not in the first forward pass.
            _layers.matrix_as_used(layer, matrix).layer()
        kind = AttentionWeight if any(map(_layers.ends_attention, layers)) else PackedWeight
        return as_parameter(kind(matrix, old.dtype), old.requires_grad)

    values = decode(stored, old.dtype, is_turned=stored.transposed)
    is_parameter = isinstance(old, torch.nn.Parameter)
    return torch.nn.Parameter(values, old.requires_grad) if is_parameter else values


def _generation_config(model: torch.nn.Module, file: Model, path: Path) -> Any:
    """It has the tokens that end a text, among others. A model's config need not know those."""
    name = "generation_config.json"
    old: Any = getattr(model, "generation_config", None)
    text = file._store.file(name)
    if old is None or text is None:
        return None
    try:
        return old.from_dict(json.loads(text))
    except (ValueError, TypeError) as error:
        raise Error(f"{path}: {name}: {error}") from error


def _note_unused(model: torch.nn.Module, unused: set[str]) -> None:
    # Transformers lists what old checkpoints have to spare.
    expected = getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()
    names = [name for name in sorted(unused) if not any(re.search(key, name) for key in expected)]
    if names:
        note(f"the model has no use for {_some(names)}")


def _note_turned(new: list[tuple[Part, torch.Tensor]]) -> None:
    names = [
        tensor.matrix.stored.name
        for part, tensor in new
        if isinstance(tensor, PackedWeight)
        and _layers.matrix_as_used(part.places[0].module, tensor.matrix).is_turned
    ]
    if names:
        note(
            f"products with {_some(names)} are slower and always exact, because the file has them "
            "as [in, out]; packing it again changes that"
        )


def _note_decoded(new: list[tuple[Part, torch.Tensor]]) -> None:
    """Norms and a few convolutions are no surprise, but the stacked matrices of experts are."""
    decoded = [(part, tensor) for part, tensor in new if not isinstance(tensor, PackedWeight)]
    megabytes = sum(tensor.nbytes for _, tensor in decoded) / 1e6
    if megabytes > _MEGABYTES_WORTH_A_NOTE:
        largest, _ = max(decoded, key=lambda pair: pair[1].nbytes)
        note(
            f"{megabytes:.0f} MB are decoded into memory, since only Linear, Conv1D and Embedding "
            f"layers compute on the file; the largest such tensor is {largest.names[0]!r}"
        )


def _some(names: list[str]) -> str:
    return repr(names[0]) + (f" and {len(names) - 1} more" if len(names) > 1 else "")
