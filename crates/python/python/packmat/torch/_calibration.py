"""Recording the statistics of each matrix's inputs."""

import pathlib
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import Any

import torch

from .. import _native
from .._arrays import lend
from .._options import Path
from .._watching import Watcher, note, progress_bar
from ._inputs import has_matrices, matrices_and_inputs
from ._names import parts_of
from ._padding import Padding
from ._weight import PackedWeight

_LEAST_ROWS = 256


def calibrate(
    model: torch.nn.Module,
    batches: Iterable[Any],
    output: Path,
    *,
    diagonal: bool = False,
    progress: bool | None = None,
) -> None:
    """Runs `model` on `batches`, and writes the file that `pack` takes as its `calibration`.

    A batch is a dict of the model's keyword arguments, a tuple or list of its positional ones, or
    its one argument. Positions that a dict's `attention_mask` hides are left out.

    It records the inputs of every `Linear`, `Conv1D` and `MultiheadAttention` layer, which takes
    `4 * inputs**2` bytes for each matrix. With `diagonal` it takes `4 * inputs`, and helps less.
    It raises `Error` if no such layer was called, or if one got NaN or infinity.
    """
    if isinstance(batches, Mapping | torch.Tensor):
        raise TypeError("`batches` is a single batch; put it into a list")
    if any(parameter.is_meta for parameter in model.parameters()):
        raise _native.Error("the model is on the meta device, but a calibration needs its weights")
    _native.check_writable(output, _files_of(model))
    recorder = _Recorder(model, diagonal)
    with ExitStack() as undo, torch.no_grad():
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
        model.eval()
        undo.enter_context(recorder.hooks())
        for batch in undo.enter_context(progress_bar("calibrate", progress, iterable=batches)):
            recorder.run(batch)

    tensors, aliases = _named(recorder.moments.values())
    if not tensors:
        raise _native.Error("no Linear or Conv1D layer got an input, so there is nothing to record")
    _note_few_inputs(recorder.moments.values())
    with Watcher("write", progress) as watcher:
        _native.write_safetensors(output, lend(tensors), aliases, watcher)


def _files_of(model: torch.nn.Module) -> list[Path]:
    """Those that `load` or Transformers read it from."""
    packed = (weight for weight in model.parameters() if isinstance(weight, PackedWeight))
    files = {path for weight in packed for path in weight.matrix.stored._entry.sources}
    if folder := getattr(model, "name_or_path", None):
        for pattern in "*model*", "*.json":
            files.update(pathlib.Path(folder).glob(pattern))
    return list(files)


class _Moments:
    """The mean of `x·xᵀ` over one matrix's inputs, or its diagonal."""

    def __init__(self, names: list[str]) -> None:
        self.names = names
        self.count = 0
        self._sums: _native.Moments | None = None
        self._shape: tuple[int, ...] = ()

    def add(self, x: torch.Tensor, diagonal: bool) -> None:
        if not x.square().sum().isfinite():
            raise _native.Error(f"the inputs of {self.names[0]!r} overflow, or hold NaN")
        if not x.numel():
            return
        if self._sums is None:
            self._sums = _native.Moments(x.shape[1], diagonal)
            self._shape = x.shape[1:] * (1 if diagonal else 2)
        self._sums.add(x.cpu().contiguous().numpy())
        self.count += len(x)

    def finish(self) -> torch.Tensor | None:
        if self._sums is None:
            return None
        return torch.frombuffer(self._sums.finish(), dtype=torch.float32).view(self._shape)


class _Recorder:
    def __init__(self, model: torch.nn.Module, diagonal: bool) -> None:
        self.moments = {part.tensor: _Moments(part.names) for part in parts_of(model)}
        self._model = model
        self._diagonal = diagonal
        self._padding = Padding(model)

    def hooks(self) -> ExitStack:
        hooks = ExitStack()
        for layer in filter(has_matrices, self._model.modules()):
            hooks.enter_context(layer.register_forward_pre_hook(self._record, with_kwargs=True))
        return hooks

    def run(self, batch: Any) -> None:
        self._padding.read_from(batch if isinstance(batch, Mapping) else {})
        if isinstance(batch, Mapping):
            self._model(**batch)
        elif isinstance(batch, tuple | list):
            self._model(*batch)
        else:
            self._model(batch)

    def _record(self, layer: torch.nn.Module, args: Any, kwargs: Any) -> None:
        for weight, x in matrices_and_inputs(layer, args, kwargs):
            # A weight that is computed from parameters is in no checkpoint.
            if weight in self.moments:
                self.moments[weight].add(self._padding.real_rows(layer, x).float(), self._diagonal)


def _note_few_inputs(all_moments: Iterable[_Moments]) -> None:
    """Some layers, such as a classifier, see only one row of each text, so the busiest counts."""
    rows = max(moments.count for moments in all_moments)
    if rows < _LEAST_ROWS:
        note(
            f"a calibration on only {rows} tokens or other inputs fits those and little else; "
            "it gains from several thousand"
        )


def _named(all_moments: Iterable[_Moments]) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
    """The file's tensors, and its metadata: the other names under which each of them applies."""
    tensors: dict[str, torch.Tensor] = {}
    aliases: dict[str, str] = {}
    # Matrices with the same inputs, such as those of queries and keys, share one tensor.
    name_by_total: dict[float, str] = {}
    for moments in all_moments:
        mean = moments.finish()
        if mean is None:
            continue
        own_name = moments.names[0]
        if not mean.isfinite().all():
            raise _native.Error(f"the statistics of {own_name!r} overflow")
        name = name_by_total.setdefault(mean.sum().item(), own_name)
        if name == own_name or not torch.equal(tensors[name], mean):
            name = own_name
            tensors[name] = mean
        aliases |= {other: name for other in moments.names if other != name}
    return tensors, aliases
