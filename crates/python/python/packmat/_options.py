"""The options that several functions share."""

import os
from typing import TypeAlias, TypedDict

from . import _native

Path: TypeAlias = str | os.PathLike[str]


class Reading(TypedDict, total=False):
    """The options of everything that reads tensors."""

    no_map: bool
    """Read files into memory instead of mapping them, in case something may overwrite them."""
    variant: str | None
    """Of a folder's weights, take those named `*.VARIANT.safetensors`."""
    model: str | None
    """The model in a gemma.cpp file without a table of contents."""
    nuq_layout: str | None
    """The NUQ layout in such a file."""
    lyra_fixed16: int | None
    """The exponent bits of Lyra layers that have only fixed16 weights."""


def completed(reading: Reading) -> dict[str, object]:
    """With `None` for each option that is not given."""
    for unknown in reading.keys() - Reading.__optional_keys__:
        raise TypeError(f"unexpected keyword argument {unknown!r}")
    return {name: reading.get(name) for name in Reading.__optional_keys__}


def check_threads(threads: int | None) -> None:
    if threads is not None and not 1 <= threads <= _native.MOST_THREADS:
        raise _native.Error(f"threads must be 1 to {_native.MOST_THREADS}, not {threads}")
