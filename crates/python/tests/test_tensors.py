import gc
import json
import multiprocessing
import os
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import packmat


def relative_error(got, expected):
    return np.linalg.norm(got - expected) / np.linalg.norm(expected)


def write_safetensors(path, tensors):
    header, data = {"__metadata__": {"format": "pt"}}, b""
    for name, (dtype, shape, values) in tensors.items():
        offsets = [len(data), len(data) + len(values)]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": offsets}
        data += values
    text = json.dumps(header).encode()
    Path(path).write_bytes(struct.pack("<Q", len(text)) + text + data)


def test_a_model_is_a_mapping_in_the_files_order(packed, arrays):
    model = packmat.open(packed)
    assert list(model) == list(arrays)
    assert [tensor.shape for tensor in model.values()] == [(48, 128), (48,), (2, 3)]
    assert [tensor.codec for tensor in model.values()] == ["i8", "f32", "int64"]
    assert "steps" in model and "step" not in model and model.get(1) is None
    with pytest.raises(KeyError, match='did you mean "layer.weight"'):
        model["layer.wieght"]


def test_a_folder_has_its_metadata_and_side_files():
    os.mkdir("folder")
    write_safetensors("folder/model.safetensors", {"w": ("F32", [1], bytes(4))})
    Path("folder/config.json").write_text('{"é": 1}', encoding="utf-8")
    packmat.pack("folder", "model.sbs")
    for model in packmat.open("folder"), packmat.open("model.sbs"):
        assert model.metadata == {"format": "pt"}
        assert json.loads(model.files["config.json"]) == {"é": 1}


def test_a_view_is_read_only_and_keeps_its_map(packed, arrays):
    tensor = packmat.open(packed)["layer.bias"]
    view = tensor.numpy(copy=False)
    assert np.shares_memory(view, tensor.__array__(copy=False))
    assert not np.shares_memory(view, np.asarray(tensor))
    with pytest.raises(packmat.Error, match="i8 values cannot be viewed"):
        packmat.open(packed)["layer.weight"].numpy(copy=False)
    with pytest.raises(ValueError):
        view.flags.writeable = True
    del tensor
    gc.collect()
    packmat.pack({"other": np.zeros(9999)}, packed)
    np.testing.assert_array_equal(view, arrays["layer.bias"])


def test_values_survive_the_overwriting_of_their_file():
    values = np.arange(5000.0)
    for read in (
        lambda: packmat.open("w.npy", no_map=False)["w"].numpy(),
        lambda: packmat.open("w.npy")["w"],
    ):
        np.save("w.npy", values)
        np.save("w.npy", read())
        np.testing.assert_array_equal(np.load("w.npy"), values)


def test_a_part_of_a_model_does_not_replace_it(packed):
    model = packmat.open(packed)
    with pytest.raises(packmat.Error, match="one of the inputs"):
        packmat.pack({"steps": model["steps"]}, packed)
    for whole in model, dict(model):
        packmat.pack(whole, packed)
        assert packmat.open(packed).keys() == model.keys()


def test_gpt2s_matrices_give_the_models_product(random):
    shapes = {"attn.c_attn.weight": (64, 192), "attn.c_proj.weight": (64, 64)}
    arrays = {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    packmat.pack(arrays, "model.sbs")
    x = random.standard_normal(64)
    for name, tensor in packmat.open("model.sbs").items():
        assert tensor.transposed
        for untransposed in False, True:
            y = tensor.apply(x, untransposed=untransposed)
            assert relative_error(y, x @ arrays[name]) < 0.02


@pytest.mark.parametrize(
    "dtype", ["?", "u1", "i1", "u2", ">i2", "u4", "i4", "u8", "i8", "f2", ">f4", "f8", "c8"]
)
@pytest.mark.filterwarnings("ignore:f64 matrices are kept")
def test_every_type_and_layout_comes_back(dtype):
    whole = np.arange(24).reshape(4, 6).astype(dtype)
    arrays = {
        "whole": whole,
        "turned": whole.T,
        "strided": whole[0, ::2],
        "scalar": whole[1, 1],
        "empty": whole[:0],
    }
    packmat.pack(arrays, "all.sbs", codec="keep")
    for name, tensor in packmat.open("all.sbs").items():
        expected = np.asarray(arrays[name], np.dtype(dtype).newbyteorder("<"))
        np.testing.assert_array_equal(tensor.numpy(), expected, strict=True)


def test_ggmls_blocks_decode_to_the_references_values(samples):
    expected = packmat.open(samples / "gguf/q2_0.safetensors")
    for name, tensor in packmat.open(samples / "gguf/q2_0.gguf").items():
        np.testing.assert_array_equal(tensor.numpy(), expected[name].numpy(), strict=True)


def test_bf16_and_scaled_fp8_are_decoded():
    one_two_minus_half = bytes([0x38, 0x40, 0xB0, 0x00])
    write_safetensors(
        "w.safetensors",
        {
            "a.weight_scale": ("F32", [], struct.pack("<f", 3)),
            "half": ("BF16", [2], bytes([0x80, 0x3F, 0x20, 0xC0])),
            "a.weight": ("F8_E4M3", [2, 2], one_two_minus_half),
        },
    )
    model = packmat.open("w.safetensors")
    assert model["half"].numpy().tolist() == [1, -2.5]
    assert model["a.weight"].numpy().tolist() == [[3, 6], [-1.5, 0]]
    assert model["a.weight"].apply([1, 1]).tolist() == [9, -1.5]


def test_fp8_without_scales_draws_a_note():
    write_safetensors("w.safetensors", {"w": ("F8_E4M3", [1, 1], bytes([0x40]))})
    with pytest.warns(packmat.Note, match="without scales"):
        assert packmat.open("w.safetensors")["w"].numpy().tolist() == [[2]]


def test_a_large_tensor_is_decoded_in_pieces():
    bits = np.arange((1 << 24) + 5, dtype=np.uint32) % 9973 + 0x2000
    write_safetensors("w.safetensors", {"w": ("BF16", [len(bits)], bits.astype("<u2").tobytes())})
    assert np.array_equal(packmat.open("w.safetensors")["w"].numpy(), (bits << 16).view(np.float32))


def test_strings_come_as_bytes(samples):
    model = packmat.open(samples / "fcp/checkpoint.fcv1")
    [strings] = [tensor for tensor in model.values() if tensor.codec == "string"]
    assert {type(item) for item in strings.numpy().flat} == {bytes}


@pytest.mark.filterwarnings("ignore:without the statistics")
@pytest.mark.parametrize("codec", ["f32", "bf16", "i8", "sfp", "nuq", "tcq4", "q4_0"])
def test_products_match_f64(codec, arrays, random):
    packmat.pack(arrays, "model.sbs", codec=codec)
    weights = packmat.open("model.sbs")["layer.weight"]
    assert relative_error(weights.numpy(), arrays["layer.weight"]) < 0.12
    for shape in (128,), (20, 128), (2, 3, 128):
        x = random.standard_normal(shape)
        expected = x @ weights.numpy().astype(np.float64).T
        for precision, bound in ("exact", 1e-6), ("fast", 1e-3), ("int8", 2e-2):
            y = weights.apply(x, precision=precision)
            assert (y.shape, y.dtype) == (expected.shape, np.float32)
            assert relative_error(y, expected) < bound


def test_products_take_options_and_any_layout(packed, random):
    weights = packmat.open(packed)["layer.weight"]
    x = random.standard_normal((48, 10), np.float32).T[::2]
    expected = np.maximum(x @ weights.numpy().astype(np.float64), 0)
    assert relative_error(weights.apply(x, untransposed=True, relu=True), expected) < 1e-6
    assert weights.apply(np.zeros((0, 128))).shape == (0, 48)


def test_products_do_not_depend_on_the_threads(packed, random):
    weights = packmat.open(packed)["layer.weight"]
    x = random.standard_normal((1000, 128), np.float32)
    np.testing.assert_array_equal(weights.apply(x, threads=1), weights.apply(x, threads=3))


def sum_of_products():
    return packmat.open("model.sbs")["layer.weight"].apply(np.ones((1000, 128))).sum()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_can_multiply(packed):
    expected = sum_of_products()
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(sum_of_products).get(timeout=60) == expected


def test_errors_name_their_cause(packed):
    model = packmat.open(packed)
    weights = model["layer.weight"]
    with pytest.raises(packmat.Error, match=r"is \[48, 128\] and needs \[batch, 128\]"):
        weights.apply(np.ones(48))
    with pytest.raises(packmat.Error, match="unknown precision"):
        weights.apply(np.ones(128), precision="best")
    with pytest.raises(packmat.Error, match="threads must be"):
        weights.apply(np.ones(128), threads=0)
    with pytest.raises(TypeError, match="complex"):
        weights.apply(np.ones(128, complex))
    with pytest.raises(packmat.Error, match="it is int64"):
        model["steps"].apply(np.ones(3))
    with pytest.raises(FileNotFoundError, match="nowhere.sbs"):
        packmat.open("nowhere.sbs")


def test_damage_is_seen_when_a_tensor_is_read(packed, arrays):
    bias = arrays["layer.bias"].tobytes()
    packed.write_bytes(packed.read_bytes().replace(bias, bias[::-1]))
    tensor = packmat.open(packed)["layer.bias"]
    for read in tensor.numpy, lambda: tensor.apply(np.ones(48)), lambda: packmat.verify(packed):
        with pytest.raises(packmat.Error, match="checksum"):
            read()


def test_torch_is_imported_only_on_demand():
    program = "import packmat, sys; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)
