"""Calibrating any PyTorch model, and running it on a packed file."""

from ._calibration import calibrate
from ._loading import load

__all__ = ["calibrate", "load"]
