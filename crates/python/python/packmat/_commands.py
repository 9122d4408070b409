"""The commands. Each keyword is the flag of the same name, and each result is that of `--json`."""

import json
import os
from collections.abc import Iterable, Mapping
from pathlib import PurePath
from typing import Any, TypeAlias, Unpack

from numpy.typing import ArrayLike

from . import _native
from ._arrays import Given, lend
from ._flags import Path, Reading, flags
from ._model import Model
from ._watching import Watcher

Report: TypeAlias = dict[str, Any]


def pack(
    source: Path | Mapping[str, ArrayLike],
    output: Path | None = None,
    *,
    codec: str | None = None,
    bits: float | None = None,
    tensor: Mapping[str, str] | None = None,
    prune: Mapping[str, float] | None = None,
    transpose: str | Iterable[str] = (),
    calibration: Path | None = None,
    gemma: bool = False,
    tokenizer: Path | None = None,
    dry_run: bool = False,
    threads: int | None = None,
    progress: bool | None = None,
    **reading: Unpack[Reading],
) -> Report:
    """Compresses weights into an `.sbs` file, or into a GGUF file if `output` ends in `.gguf`.

    `source` is anything that `open` reads or gives, or a dict of arrays or tensors. `codec` is
    for the weight matrices, and is `i8` by default. `tensor` maps globs of names to other codecs,
    and `prune` maps them to densities. `packmat help pack` describes all the options.
    """
    options = flags(
        reading,
        output=output,
        codec=codec,
        bits=bits,
        tensor=tensor,
        prune=prune,
        transpose=transpose,
        calibration=calibration,
        gemma=gemma,
        tokenizer=tokenizer,
        dry_run=dry_run,
        threads=threads,
    )
    if isinstance(source, Model):
        return _run("pack", ["the model"], options, progress, source._store)
    if isinstance(source, Mapping):
        return _run("pack", ["the arrays"], options, progress, lend(source))
    if not isinstance(source, str | bytes | os.PathLike):
        raise TypeError(
            "`source` must be a path or a dict of arrays, such as a model's `state_dict()`, "
            f"not {type(source).__name__}"
        )
    return _run("pack", [source], options, progress)


def unpack(
    file: Path,
    output: Path,
    *,
    dtype: str | None = None,
    hf: bool = False,
    shard_size: int | str | None = None,
    only: str | Iterable[str] | None = None,
    threads: int | None = None,
    progress: bool | None = None,
    **reading: Unpack[Reading],
) -> Report:
    """Decodes a file, with the original names, shapes and types.

    `output` is a safetensors, `.npy` or `.fcv1` file, or a folder. A new folder is a `str` that
    ends in `/`, or a `Path` without a suffix. `packmat help unpack` describes all the options.
    """
    # `pathlib` drops the slash that would mark a folder.
    if isinstance(output, PurePath) and not output.suffix and not os.path.exists(output):
        output = os.path.join(output, "")
    options = flags(
        reading,
        output=output,
        dtype=dtype,
        hf=hf,
        shard_size=shard_size,
        only=_some_globs(only),
        threads=threads,
    )
    return _run("unpack", [file], options, progress)


def diff(
    a: Path,
    b: Path,
    *,
    only: str | Iterable[str] | None = None,
    threads: int | None = None,
    progress: bool | None = None,
    **reading: Unpack[Reading],
) -> Report:
    """Measures the error of each tensor of `b` against `a`, and compares their side files."""
    return _run("diff", [a, b], flags(reading, only=_some_globs(only), threads=threads), progress)


def verify(
    file: Path,
    *,
    threads: int | None = None,
    progress: bool | None = None,
    **reading: Unpack[Reading],
) -> Report:
    """Reads a whole file, and lists NaN and infinity. It raises `Error` if the file is damaged."""
    return _run("verify", [file], flags(reading, threads=threads), progress)


def _some_globs(only: str | Iterable[str] | None) -> list[str] | None:
    """Without any flag, the command would take all tensors."""
    if only is None:
        return None
    if globs := [only] if isinstance(only, str) else list(only):
        return globs
    raise _native.Error("`only` is empty, so it selects no tensor")


def _run(
    command: str,
    paths: list[Path],
    options: list[str],
    progress: bool | None,
    tensors: _native.Store | list[Given] | None = None,
) -> Report:
    arguments = ["packmat", command, *options, "--", *map(os.fsdecode, paths)]
    with Watcher(command, progress) as watcher:
        report: Report = json.loads(_native.run(arguments, tensors, watcher))
    return report
