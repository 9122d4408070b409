"""Notes and progress, on their way to the user."""

import inspect
import warnings
from itertools import count
from typing import TYPE_CHECKING, Any, Self

if TYPE_CHECKING:
    from tqdm import tqdm


class Note(UserWarning):
    """Something that packmat left out, ignored or harmed, or advice. The command prints these."""


def note(text: str) -> None:
    """Warns at the caller's own line, however deep in the package this is."""
    frame = inspect.currentframe()
    for level in count(1):
        if not frame or frame.f_globals.get("__name__", "").partition(".")[0] != "packmat":
            warnings.warn(text, Note, stacklevel=level)
            return
        frame = frame.f_back


def progress_bar(label: str, progress: bool | None, **options: Any) -> "tqdm[Any]":
    """With a `progress` of None, it shows only in a terminal or a notebook."""
    # Imported late, because it takes longer than the rest of the package.
    from tqdm.auto import tqdm

    hidden = None if progress is None else not progress
    return tqdm(desc=label, disable=hidden, leave=False, **options)


class Watcher:
    """What native work reports to."""

    def __init__(self, label: str, progress: bool | None = None) -> None:
        self._label = label
        self._progress = progress
        self._bar: tqdm[Any] | None = None

    def note(self, text: str) -> None:
        note(text)

    def show_progress(self, done: int, total: int) -> None:
        if not total:
            return
        if self._bar is None:
            self._bar = progress_bar(
                self._label, self._progress, total=total, unit=" values", unit_scale=True
            )
        self._bar.update(done - self._bar.n)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()
