"""The Rust half of the package. It is private, and trusts the Python half to pass fitting types."""

from collections.abc import Mapping
from typing import Any, Self, TypeAlias, final

from numpy.typing import NDArray

from ._arrays import Given
from ._options import Path
from ._watching import Watcher

__all__ = [
    "MOST_THREADS",
    "VERSION",
    "Entry",
    "Error",
    "Linear",
    "Moments",
    "Store",
    "Weights",
    "average",
    "check_writable",
    "diff",
    "find_openmp",
    "pack",
    "run_in_terminal",
    "unpack",
    "verify",
    "write_safetensors",
]

_Options: TypeAlias = Mapping[str, object]
_Report: TypeAlias = dict[str, Any]

VERSION: str
MOST_THREADS: int

class Error(ValueError):
    """A file, an array or an option that packmat cannot work with."""

def pack(
    source: str | Store | list[Given], options: _Options, reading: _Options, setting: _Options
) -> _Report: ...
def unpack(file: str, options: _Options, reading: _Options, setting: _Options) -> _Report: ...
def diff(a: str, b: str, only: list[str], reading: _Options, setting: _Options) -> _Report: ...
def verify(file: str, reading: _Options, setting: _Options) -> _Report: ...
def average(
    models: list[str],
    output: str,
    weights: list[float],
    codec: str | None,
    calibration: str | None,
    reading: _Options,
    setting: _Options,
) -> _Report: ...
def run_in_terminal(arguments: list[str]) -> int:
    """Is the whole command, which takes the process's signals. It gives the exit status."""

def write_safetensors(
    path: Path, arrays: list[Given], metadata: dict[str, str], watcher: Watcher
) -> None: ...
def check_writable(path: Path, inputs: list[Path]) -> None:
    """It also raises `Error` if `path` is one of `inputs`."""

def find_openmp(library: Path) -> bool:
    """Looks for an OpenMP runtime among the dependencies of a library that is loaded."""

@final
class Store:
    def __new__(cls, path: Path, reading: _Options, watcher: Watcher) -> Self: ...
    def as_transformers_has_it(self, threads: int, watcher: Watcher) -> Store:
        """With Hugging Face's names and layout and FP8 decoded, to be read on so many threads."""

    @staticmethod
    def from_bytes(file: bytes) -> Store: ...
    def tensors_of_tied_places(self, names: list[str | None]) -> list[str] | None:
        """From each place's own tensor, if one is stored, to the one that Transformers gives it."""

    def file(self, name: str) -> bytes | None: ...
    def names(self) -> list[str]: ...
    def entry(self, name: str) -> Entry: ...
    def metadata(self) -> dict[str, str]: ...
    def files(self) -> dict[str, bytes]: ...

@final
class Entry:
    @property
    def name(self) -> str: ...
    @property
    def shape(self) -> list[int]: ...
    @property
    def codec(self) -> str: ...
    @property
    def stored_bytes(self) -> int: ...
    @property
    def is_transposed(self) -> bool: ...
    @property
    def bias(self) -> list[float] | None: ...
    @property
    def numpy_type(self) -> str:
        """The type of the values that `memory` lends and `decode` writes."""

    @property
    def sources(self) -> list[Path]:
        """The files that its model was read from."""

    def to_file(self) -> bytes:
        """An `.sbs` file with only this tensor."""

    def verify_checksum(self) -> None: ...
    def memory(self) -> Any:
        """`None`, or a buffer with the values, if they need no decoding."""

    def strings(self) -> list[bytes] | None: ...
    def decode(self, out: NDArray[Any]) -> None: ...
    def weights(self) -> Weights:
        """Checks the checksum, and prepares for products."""

@final
class Weights:
    def unoriented(self) -> Weights:
        """The matrix as it is stored, whichever way round its model has it."""

    def layer(self, width: int, untransposed: bool | None, relu: bool, precision: str) -> Linear:
        """The product with inputs of `width` values."""

@final
class Linear:
    @property
    def outputs(self) -> int: ...
    def apply(
        self,
        x: NDArray[Any],
        bias: NDArray[Any] | None,
        y: NDArray[Any],
        threads: int | None,
        in_openmp: bool,
    ) -> None:
        """All are contiguous float32, and `y` is new."""

    def look_up_rows(self, indices: NDArray[Any], out: NDArray[Any]) -> None:
        """From contiguous int64 into new float32."""

@final
class Moments:
    def __new__(cls, cols: int, diagonal: bool) -> Self: ...
    def add(self, inputs: NDArray[Any]) -> None:
        """Whole rows of contiguous float32."""

    def finish(self) -> bytearray:
        """The means as float32. Nothing may be called after it."""
