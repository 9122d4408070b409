from pathlib import Path

import numpy as np
import pytest

import packmat


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def samples():
    """The files that the Rust tests have, with the results of the programs that made them."""
    return Path(__file__).parents[2] / "formats/tests/data"


@pytest.fixture
def random():
    return np.random.default_rng(1)


@pytest.fixture
def arrays(random):
    return {
        "layer.weight": random.standard_normal((48, 128), np.float32),
        "layer.bias": random.standard_normal(48, np.float32),
        "steps": np.arange(6).reshape(2, 3),
    }


@pytest.fixture
def packed(arrays):
    packmat.pack(arrays, "model.sbs")
    return Path("model.sbs")
