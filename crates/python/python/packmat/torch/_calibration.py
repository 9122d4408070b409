"""Recording the statistics of each matrix's inputs."""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from .. import _native
from .._arrays import lend
from .._flags import Path
from .._watching import Watcher, progress_bar
from ._layers import multiplies
from ._names import parts_of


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

    It records the inputs of every `Linear` and `Conv1D` layer, which takes `4 * inputs**2` bytes
    for each. With `diagonal` it takes `4 * inputs`, and helps less. It raises `Error` if no such
    layer was called.
    """
    if isinstance(batches, Mapping | torch.Tensor):
        raise TypeError("`batches` is a single batch; put it into a list")
    _native.check_writable(output)
    recorder = _Recorder(diagonal)
    with ExitStack() as undo, torch.no_grad():
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
        model.eval()
        undo.enter_context(recorder.hooked_into(model))
        for batch in undo.enter_context(progress_bar("calibrate", progress, iterable=batches)):
            recorder.run(model, batch)

    tensors, aliases = _named(recorder.moments)
    if not tensors:
        raise _native.Error("no Linear or Conv1D layer got an input, so there is nothing to record")
    with Watcher("write", progress) as watcher:
        _native.write_safetensors(output, lend(tensors), aliases, watcher)


class _Moments:
    """The mean of `x·xᵀ` over one matrix's inputs, or its diagonal."""

    def __init__(self, names: list[str]) -> None:
        self.names = names
        self.sums: torch.Tensor | None = None
        self.count = 0

    def add(self, x: torch.Tensor, diagonal: bool) -> None:
        if self.sums is None:
            self.sums = x.new_zeros(x.shape[1:] * (1 if diagonal else 2))
        if diagonal:
            self.sums += x.square().sum(0)
        else:
            self.sums.addmm_(x.T, x)
        self.count += len(x)


class _Recorder:
    def __init__(self, diagonal: bool) -> None:
        self.moments: list[_Moments] = []
        self._diagonal = diagonal
        self._mask: torch.Tensor | None = None

    def hooked_into(self, model: torch.nn.Module) -> ExitStack:
        hooks = ExitStack()
        for part in parts_of(model):
            modules = {place.module for place in part.places if place.attribute == "weight"}
            moments = _Moments(part.names)
            self.moments.append(moments)
            for layer in filter(multiplies, modules):
                hook = partial(self._record, moments)
                hooks.enter_context(layer.register_forward_pre_hook(hook, with_kwargs=True))
        return hooks

    def run(self, model: torch.nn.Module, batch: Any) -> None:
        self._mask = None
        if isinstance(batch, Mapping):
            self._mask = batch.get("attention_mask")
            model(**batch)
        elif isinstance(batch, tuple | list):
            model(*batch)
        else:
            model(batch)

    def _record(
        self,
        moments: _Moments,
        _layer: torch.nn.Module,
        args: tuple[torch.Tensor, ...],
        kwargs: dict[str, torch.Tensor],
    ) -> None:
        x, *_ = *args, *kwargs.values()
        if x.is_nested:
            x = torch.cat(x.unbind())
        elif self._mask is not None and x.shape[:-1] == self._mask.shape:
            x = x[self._mask.to(x.device, torch.bool)]
        moments.add(x.reshape(-1, x.shape[-1]).float(), self._diagonal)


def _named(all_moments: list[_Moments]) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
    """The file's tensors, and its metadata: the other names under which each of them applies."""
    tensors: dict[str, torch.Tensor] = {}
    aliases: dict[str, str] = {}
    # Matrices with the same inputs, such as those of queries and keys, share one tensor.
    name_by_total: dict[float, str] = {}
    for moments in all_moments:
        if moments.sums is None or not moments.count:
            continue
        mean = moments.sums.div_(moments.count)
        own_name = moments.names[0]
        name = name_by_total.setdefault(mean.sum().item(), own_name)
        if name == own_name or not torch.equal(tensors[name], mean):
            name = own_name
            tensors[name] = mean
        aliases |= {other: name for other in moments.names if other != name}
    return tensors, aliases
