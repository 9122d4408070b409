"""Compress neural-network weights, map them without a copy, and compute on them as they are.

`packmat.torch`, which must be imported by name, calibrates and runs PyTorch models.
"""

from ._commands import average, diff, pack, unpack, verify
from ._model import Model, open
from ._native import VERSION as _VERSION
from ._native import Error
from ._tensor import Precision, Tensor
from ._watching import Note

__version__ = _VERSION
__all__ = [
    "Error",
    "Model",
    "Note",
    "Precision",
    "Tensor",
    "average",
    "diff",
    "open",
    "pack",
    "unpack",
    "verify",
]
