"""A file of tensors, as a mapping."""

import os
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Unpack

from . import _native
from ._options import Path, Reading, completed
from ._tensor import Tensor
from ._watching import Watcher


class Model(Mapping[str, Tensor]):
    """The tensors of a file, by name and in the file's order. `open` makes one.

    There is nothing to close: the file stays mapped while this, a tensor or a view is alive.
    """

    def __init__(self, store: _native.Store) -> None:
        self._store = store
        self._tensors = {name: Tensor(store.entry(name)) for name in store.names()}

    @cached_property
    def metadata(self) -> Mapping[str, str]:
        """The file's metadata."""
        return self._store.metadata()

    @cached_property
    def files(self) -> Mapping[str, bytes]:
        """The side files, such as `config.json` and the tokenizer's."""
        return self._store.files()

    def __getitem__(self, name: str) -> Tensor:
        if not isinstance(name, str):
            raise KeyError(name)
        # The store's error suggests a similar name.
        return self._tensors.get(name) or Tensor(self._store.entry(name))

    def __contains__(self, name: object) -> bool:
        return name in self._tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def __repr__(self) -> str:
        return f"<packmat.Model of {len(self)} tensor{'' if len(self) == 1 else 's'}>"


def open(path: Path, **reading: Unpack[Reading]) -> Model:
    """Maps an `.sbs`, GGUF or safetensors file, a model's folder, or any other source.

    Nothing may truncate or overwrite the file while its tensors are still to be read, and that
    includes this process: `open(path, "wb")` would change the values or crash the interpreter.
    `no_map=True` reads a copy instead, and is the default for an `.npy` file. `pack` and `unpack`
    are safe, since they replace a file.
    """
    # `numpy.save` empties its file before it asks a tensor for its values.
    reading.setdefault("no_map", os.fsdecode(path).endswith(".npy"))
    with Watcher("open") as watcher:
        return Model(_native.Store(path, completed(reading), watcher))
