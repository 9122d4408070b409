"""The commands. Each keyword is the flag of the same name, and each result is that of `--json`."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import PurePath
from typing import Any, TypeAlias, Unpack

from numpy.typing import ArrayLike

from . import _native
from ._arrays import Given, lend
from ._model import Model
from ._options import Path, Reading, check_threads, completed
from ._watching import Watcher

Report: TypeAlias = dict[str, Any]


def pack(
    source: Path | Mapping[str, ArrayLike],
    output: Path | None = None,
    *,
    codec: str | None = None,
    bits: float | None = None,
    size: int | str | None = None,
    tensor: Mapping[str, str] | None = None,
    prune: Mapping[str, float] | None = None,
    transpose: str | Iterable[str] = (),
    calibration: Path | None = None,
    calibration_text: Path | Iterable[Path] = (),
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
    and `prune` maps them to densities. Below 8 bits, a language model calibrates itself, which
    takes minutes, unless `calibration` is a file of statistics or `"none"`. `packmat help pack`
    describes all the options.
    """
    options = {
        "output": _optional_path(output),
        "codec": _optional_text(codec),
        "bits": bits,
        "size": _optional_text(size),
        "tensor": list((tensor or {}).items()),
        "prune": list((prune or {}).items()),
        "transpose": _globs(transpose),
        "calibration": _optional_path(calibration),
        "calibration_text": _paths(calibration_text),
        "gemma": bool(gemma),
        "tokenizer": _optional_path(tokenizer),
        "dry_run": bool(dry_run),
    }
    with _setting("pack", threads, progress) as setting:
        return _native.pack(_weights(source), options, completed(reading), setting)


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
    options = {
        "output": os.fsdecode(output),
        "dtype": _optional_text(dtype),
        "hf": bool(hf),
        "shard_size": _optional_text(shard_size),
        "only": _selection(only),
    }
    with _setting("unpack", threads, progress) as setting:
        return _native.unpack(os.fsdecode(file), options, completed(reading), setting)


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
    with _setting("diff", threads, progress) as setting:
        return _native.diff(
            os.fsdecode(a), os.fsdecode(b), _selection(only), completed(reading), setting
        )


def verify(
    file: Path,
    *,
    threads: int | None = None,
    progress: bool | None = None,
    **reading: Unpack[Reading],
) -> Report:
    """Reads a whole file, and lists NaN and infinity. It raises `Error` if the file is damaged."""
    with _setting("verify", threads, progress) as setting:
        return _native.verify(os.fsdecode(file), completed(reading), setting)


def average(
    models: Iterable[Path],
    output: Path,
    *,
    weights: Iterable[float] = (),
    codec: str | None = None,
    calibration: Path | None = None,
    threads: int | None = None,
    progress: bool | None = None,
    **reading: Unpack[Reading],
) -> Report:
    """Writes the weighted mean of models with the same tensors, in f32 unless `codec` is given."""
    with _setting("average", threads, progress) as setting:
        return _native.average(
            _paths(models),
            os.fsdecode(output),
            list(weights),
            _optional_text(codec),
            _optional_path(calibration),
            completed(reading),
            setting,
        )


def _weights(source: Path | Mapping[str, ArrayLike]) -> str | _native.Store | list[Given]:
    if isinstance(source, Model):
        return source._store
    if isinstance(source, Mapping):
        return lend(source)
    if not isinstance(source, str | bytes | os.PathLike):
        raise TypeError(
            "`source` must be a path or a dict of arrays, such as a model's `state_dict()`, "
            f"not {type(source).__name__}"
        )
    return os.fsdecode(source)


def _optional_path(path: Path | None) -> str | None:
    return None if path is None else os.fsdecode(path)


def _paths(paths: Path | Iterable[Path]) -> list[str]:
    if isinstance(paths, str | bytes | os.PathLike):
        return [os.fsdecode(paths)]
    return [os.fsdecode(path) for path in paths]


def _optional_text(value: object) -> str | None:
    return None if value is None else str(value)


def _globs(globs: str | Iterable[str] | None) -> list[str]:
    if globs is None:
        return []
    return [globs] if isinstance(globs, str) else list(globs)


def _selection(only: str | Iterable[str] | None) -> list[str]:
    """Without any glob, the library would take all tensors."""
    globs = _globs(only)
    if only is not None and not globs:
        raise _native.Error("`only` is empty, so it selects no tensor")
    return globs


@contextmanager
def _setting(label: str, threads: int | None, progress: bool | None) -> Iterator[dict[str, object]]:
    check_threads(threads)
    with Watcher(label, progress) as watcher:
        yield {"threads": threads, "watcher": watcher}
