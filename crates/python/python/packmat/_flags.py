"""Keyword arguments as the command's flags, which the command then checks."""

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import TypeAlias, TypedDict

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


def flags(reading: Reading, **options: object) -> list[str]:
    for unknown in reading.keys() - Reading.__optional_keys__:
        raise TypeError(f"unexpected keyword argument {unknown!r}")
    return [
        flag
        for name, value in {**options, **reading}.items()
        for flag in _spellings("--" + name.replace("_", "-"), value)
    ]


def _spellings(flag: str, value: object) -> Iterator[str]:
    match value:
        case None | False:
            pass
        case True:
            yield flag
        case str() | bytes() | os.PathLike():
            yield f"{flag}={os.fsdecode(value)}"
        case Mapping():
            yield from (f"{flag}={glob}={choice}" for glob, choice in value.items())
        case Iterable():
            yield from (f"{flag}={item}" for item in value)
        case _:
            yield f"{flag}={value}"
