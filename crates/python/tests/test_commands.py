import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
import warnings
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

import packmat

COMMAND = [sys.executable, "-m", "packmat"]


def report_of(*arguments):
    finished = subprocess.run([*COMMAND, *arguments, "--json"], capture_output=True, check=True)
    return json.loads(finished.stdout)


def test_the_reports_are_those_of_the_command(packed):
    assert packmat.pack(packed, "b.sbs", tensor={"*.weight": "f16"}, threads=1) == report_of(
        "pack", packed, "-o", "b.sbs", "--tensor", "*.weight=f16"
    )
    assert packmat.diff(packed, "b.sbs", only="layer.*") == report_of(
        "diff", packed, "b.sbs", "--only", "layer.*"
    )
    assert packmat.verify(packed) == report_of("verify", packed)
    assert packmat.unpack(
        packed, "c.safetensors", dtype="f16", only=["*.bias", "steps"]
    ) == report_of(
        "unpack", packed, "-o", "c.safetensors", "--dtype=f16", "--only=*.bias", "--only=steps"
    )


def test_the_name_chooses_the_format(arrays):
    with pytest.warns(packmat.Note):
        packmat.pack(arrays, "model.gguf")
    assert Path("model.gguf").read_bytes().startswith(b"GGUF")
    with pytest.warns(packmat.Note):
        packmat.unpack("model.gguf", "bias.npy", only="*.bias")
    np.testing.assert_array_equal(np.load("bias.npy"), arrays["layer.bias"])


def test_a_path_without_a_suffix_is_a_folder(packed):
    packmat.unpack(packed, Path("new"))
    assert Path("new/model.safetensors").is_file()


def test_an_existing_file_without_a_suffix_is_no_folder(packed):
    Path("weights").write_bytes(b"old")
    packmat.unpack(packed, Path("weights"))
    assert "layer.weight" in packmat.open("weights")


def test_options_reach_the_file(arrays):
    packmat.pack(arrays, "turned.sbs", transpose="*.weight", codec="keep")
    turned = packmat.open("turned.sbs")["layer.weight"]
    assert turned.transposed
    np.testing.assert_array_equal(turned.numpy(), arrays["layer.weight"].T)

    packmat.pack(arrays, "pruned.sbs", prune={"*.weight": 0.25})
    assert np.count_nonzero(packmat.open("pruned.sbs")["layer.weight"].numpy()) == 48 * 128 / 4
    assert packmat.pack(arrays, dry_run=True)["output"] is None


def test_an_open_model_and_its_tensors_are_packed_as_their_file_is(arrays):
    os.mkdir("folder")
    packmat.pack(arrays, "plain.sbs", codec="keep")
    packmat.unpack("plain.sbs", "folder/model.safetensors")
    Path("folder/config.json").write_text("{}")
    packmat.pack("folder", "turned.sbs", transpose="*.weight")
    model = packmat.open("turned.sbs")

    packmat.pack(model, "whole.sbs")
    assert Path("whole.sbs").read_bytes() == Path("turned.sbs").read_bytes()
    packmat.pack({"renamed": model["layer.weight"], "new": np.ones(2)}, "some.sbs")
    renamed = packmat.open("some.sbs")["renamed"]
    assert renamed.transposed
    np.testing.assert_array_equal(renamed.numpy(), model["layer.weight"].numpy())


def test_an_empty_selection_is_refused(packed):
    with pytest.raises(packmat.Error, match="selects no tensor"):
        packmat.unpack(packed, "x.safetensors", only=[])


@pytest.mark.parametrize("name", ["-o.sbs", "a b=c.sbs", "größe.sbs", os.fsdecode(b"\xff.sbs")])
def test_any_file_name_works(name, arrays):
    packmat.pack(arrays, name)
    assert packmat.verify(Path(name))["tensor_count"] == len(packmat.open(name)) == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"codec": "i7"}, "`codec`: .*i7"),
        ({"codec": "i8", "bits": 3}, "`codec` cannot be used with `bits`"),
        ({"tensor": {"layer.wieght": "f16"}}, 'did you mean "layer.weight"'),
        ({"output": "x.gguf", "gemma": True}, "not a GGUF file"),
        ({"output": None}, "`output` is needed"),
        ({"threads": 0}, "threads must be"),
    ],
)
def test_wrong_options_raise(options, message, arrays):
    with pytest.raises(packmat.Error, match=message) as raised:
        packmat.pack(arrays, **{"output": "x.sbs", **options})
    assert "--" not in str(raised.value)
    assert os.listdir() == []


def test_wrong_types_raise(arrays):
    with pytest.raises(TypeError, match="'codecs'"):
        packmat.pack(arrays, "x.sbs", codecs="i8")
    with pytest.raises(TypeError, match="or a dict of arrays"):
        packmat.pack(np.ones(3), "x.sbs")
    with pytest.raises(TypeError, match="'nested' is a dict"):
        packmat.pack({"nested": arrays}, "x.sbs")
    with pytest.raises(packmat.Error, match='"wide": its type complex128'):
        packmat.pack({"wide": np.ones(2, complex)}, "x.sbs")


def test_notes_are_warnings_at_the_callers_line(arrays):
    with pytest.warns(packmat.Note, match="without the statistics") as caught:
        report = packmat.pack(arrays, "x.sbs", codec="tcq2")
    assert [str(warning.message) for warning in caught] == report["notes"]
    assert caught[0].filename == __file__


def test_advice_names_keywords_and_not_flags(random):
    with pytest.warns(packmat.Note, match=r'pack with `tensor=\{"wide": "i8"\}`'):
        packmat.pack({"wide": random.standard_normal((64, 64))}, "x.sbs")


def test_a_note_that_is_an_error_leaves_the_old_file(packed, arrays):
    before = packed.read_bytes()
    with warnings.catch_warnings(action="error"), pytest.raises(packmat.Note):
        packmat.pack(arrays, packed, codec="tcq2")
    assert packed.read_bytes() == before
    assert os.listdir() == [packed.name]


@pytest.fixture
def long_job(random):
    """It would take minutes."""
    matrix = random.standard_normal((256, 256), np.float32)
    return {f"{layer}.weight": matrix for layer in range(50_000)}


@pytest.fixture(autouse=True)
def ctrl_c_is_not_ignored():
    """A job in the background of a script starts with that signal ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@contextmanager
def interrupted_when(is_ready):
    """Only if the call has released the GIL does the thread that waits here get to run."""

    def interrupt():
        deadline = time.monotonic() + 60
        while not is_ready() and time.monotonic() < deadline:
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        yield


def test_a_long_call_shows_progress_and_stops_cleanly(long_job, arrays, capsys):
    shown = []

    def shows_progress():
        shown.append(capsys.readouterr().err)
        return "%" in shown[-1]

    with interrupted_when(shows_progress):
        packmat.pack(long_job, "x.sbs", codec="tcq4", progress=True)
    assert "pack:" in shown[-1]
    assert os.listdir() == []
    assert packmat.pack(arrays, "x.sbs")["output"] == "x.sbs"


def test_the_command_has_its_own_exit_statuses():
    assert subprocess.call([*COMMAND, "verify", "nowhere"]) == 1
    assert subprocess.call([*COMMAND, "verify"]) == 2


@pytest.mark.skipif(sys.platform == "win32", reason="it sends a signal")
def test_ctrl_c_ends_the_command_cleanly(random, capfd):
    np.save("w.npy", random.standard_normal((4096, 4096), np.float32))
    command = subprocess.Popen([*COMMAND, "pack", "w.npy", "-o", "w.sbs", "--codec", "tcq4"])
    while len(os.listdir()) == 1 and command.poll() is None:
        time.sleep(0.01)
    command.send_signal(signal.SIGINT)
    assert command.wait() == 1
    assert "interrupted" in capfd.readouterr().err
    assert os.listdir() == ["w.npy"]


def test_models_are_averaged():
    for name, value in ("a.sbs", 1), ("b.sbs", 5):
        packmat.pack({"w": np.full((2, 4), value, np.float32)}, name, codec="keep")
    packmat.average(["a.sbs", "b.sbs"], "mean.sbs", weights=[3, 1])
    np.testing.assert_array_equal(packmat.open("mean.sbs")["w"].numpy(), np.full((2, 4), 2))


@pytest.mark.filterwarnings("ignore:rows that are not whole blocks", "ignore:llama.cpp ")
def test_a_language_model_calibrates_itself():
    tiny = Path(__file__).parents[2] / "formats/tests/data/gguf/models/qwen2"
    model = Path("model")
    model.mkdir()
    for name in ["model.safetensors", "tokenizer.json", "tokenizer_config.json"]:
        shutil.copy(tiny / name, model)
    # Samples end with the context. Long ones would take minutes in an unoptimised build.
    short = {"max_position_embeddings": 4, "rope_scaling": None}
    config = json.loads((tiny / "config.json").read_text()) | short
    (model / "config.json").write_text(json.dumps(config))
    Path("text.txt").write_text("A few words to read.")
    report = packmat.pack(model, "small.gguf", size="70kB", calibration_text="text.txt")
    assert report["file_bytes"] <= 70_000 and report["divergence"]["kl"] > 0
    assert packmat.pack(model, "plain.gguf", codec="q4_0", calibration="none")["divergence"] is None
