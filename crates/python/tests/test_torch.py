import copy
import io
import os
import pickle
import subprocess
import sys
import tracemalloc
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as hf
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import packmat
import packmat.torch

pytestmark = pytest.mark.filterwarnings("ignore:a calibration on only")

TOKENS = torch.arange(3, 13).reshape(2, 5)
SIZES = {"vocab_size": 96, "hidden_size": 64, "num_attention_heads": 2, "num_hidden_layers": 1}
IDS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
CONV1D = "*.c_*.weight"

MODELS = {
    "gpt2": (hf.AutoModelForCausalLM, hf.GPT2Config(**SIZES, **IDS, n_positions=32), {}),
    "llama": (hf.AutoModelForCausalLM, hf.LlamaConfig(**SIZES, intermediate_size=128), {}),
    # Its linear layers are of a subclass that multiplies by itself.
    "falcon": (hf.AutoModelForCausalLM, hf.FalconConfig(**SIZES), {}),
    "bert": (hf.AutoModelForMaskedLM, hf.BertConfig(**SIZES, intermediate_size=128), {}),
    "t5": (
        hf.AutoModelForSeq2SeqLM,
        hf.T5Config(vocab_size=96, d_model=64, d_kv=32, d_ff=128, num_layers=1, num_heads=2),
        {"decoder_input_ids": TOKENS},
    ),
    "whisper": (
        hf.AutoModelForSpeechSeq2Seq,
        hf.WhisperConfig(
            vocab_size=96,
            d_model=48,
            num_mel_bins=8,
            max_source_positions=16,
            encoder_layers=1,
            decoder_layers=1,
            encoder_ffn_dim=64,
            decoder_ffn_dim=64,
            **IDS,
        ),
        {
            "input_ids": None,
            "input_features": torch.arange(512.0).sin().view(2, 8, 32),
            "decoder_input_ids": TOKENS,
        },
    ),
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(1)


def make(name, device="cpu"):
    kind, config, _ = MODELS[name]
    with torch.device(device):
        return kind.from_config(copy.deepcopy(config)).eval()


def inputs_of(name):
    inputs = {"input_ids": TOKENS} | MODELS[name][2]
    return {key: value for key, value in inputs.items() if value is not None}


def pack_quietly(*arguments, **options):
    """Tiny random models draw notes that are beside the point."""
    with warnings.catch_warnings(action="ignore"):
        return packmat.pack(*arguments, **options)


def pack_model(name, **options):
    make(name).save_pretrained("folder")
    return pack_quietly("folder", "model.sbs", **options)


def unpacked(name):
    """The same weights in Transformers' own layers."""
    packmat.unpack("model.sbs", "unpacked/")
    return MODELS[name][0].from_pretrained("unpacked")


def assert_close(got, expected, bound=1e-5):
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
    assert (got - expected).norm() <= bound * expected.norm()


@pytest.mark.parametrize("codec", ["i8", "tcq4"])
@pytest.mark.parametrize("name", MODELS)
def test_a_meta_model_gives_the_results_of_the_unpacked_one(name, codec):
    pack_model(name, codec=codec)
    model = packmat.torch.load(make(name, "meta"), "model.sbs")
    expected = unpacked(name)(**inputs_of(name)).logits
    for mode in torch.no_grad, torch.inference_mode, torch.enable_grad:
        with mode():
            assert_close(model(**inputs_of(name)).logits, expected)


def test_generation_matches_and_tied_weights_stay_tied():
    pack_model("gpt2")
    model = packmat.torch.load(make("gpt2").train(), "model.sbs")
    assert model.lm_head.weight is model.transformer.wte.weight
    assert type(model.transformer.h[0].mlp.c_fc).__name__ == "PackedConv1D"
    options = {"max_new_tokens": 8, "do_sample": False}
    assert model.generate(TOKENS, **options).equal(unpacked("gpt2").generate(TOKENS, **options))
    with pytest.raises(RuntimeError, match="`packmat.unpack` writes a checkpoint"):
        model.save_pretrained("saved")


def test_the_generation_config_comes_from_the_file():
    model = make("llama")
    model.generation_config.eos_token_id = [2, 7]
    model.save_pretrained("folder")
    assert packmat.torch.load(make("llama", "meta"), "folder").generation_config.eos_token_id == [
        2,
        7,
    ]
    Path("folder/generation_config.json").write_text("{")
    with pytest.raises(packmat.Error, match="generation_config.json: Expecting"):
        packmat.torch.load(make("llama", "meta"), "folder")


def test_a_model_that_renames_its_checkpoint_and_the_way_out():
    config = hf.ViTConfig(**SIZES, intermediate_size=64, image_size=8, patch_size=4)
    model, image = hf.ViTModel(config).eval(), torch.randn(1, 3, 8, 8)
    model.save_pretrained("original")
    with pytest.raises(packmat.Error, match="save_original_format=False"):
        packmat.torch.load(hf.ViTModel(config), "original")
    model.save_pretrained("renamed", save_original_format=False)
    assert_close(packmat.torch.load(hf.ViTModel(config), "renamed")(image)[0], model(image)[0])


def test_much_decoding_draws_a_note():
    packmat.pack({"experts": np.zeros((2, 2600, 2600), np.float32)}, "model.sbs", codec="keep")
    model = torch.nn.ParameterDict({"experts": torch.empty(2, 2600, 2600, device="meta")})
    with pytest.warns(packmat.Note, match="54 MB are decoded .* is 'experts'"):
        packmat.torch.load(model, "model.sbs")


def test_conv1d_layers_that_were_not_transposed():
    make("gpt2").save_pretrained("unpacked")
    with pytest.warns(packmat.Note, match="slower and always exact"):
        model = packmat.torch.load(make("gpt2", "meta"), "unpacked")
    expected = hf.AutoModelForCausalLM.from_pretrained("unpacked")
    assert_close(model(TOKENS).logits, expected(TOKENS).logits)


@pytest.mark.parametrize("name", ["gpt2", "t5"])
@pytest.mark.parametrize("stored", ["both alike", "both different", "only the head"])
def test_tables_are_tied_as_transformers_ties_them(name, stored):
    original = make(name)
    table = original.get_input_embeddings().weight
    tensors = {key: value.detach() for key, value in original.named_parameters()}
    if stored == "only the head":
        tensors = {key: value for key, value in tensors.items() if not value.equal(table)}
    tensors["lm_head.weight"] = table.detach() * (-2 if stored == "both different" else 1)
    packmat.pack(tensors, "model.sbs", codec="f32")
    packmat.unpack("model.sbs", "unpacked/")
    original.config.save_pretrained("unpacked")

    model = packmat.torch.load(make(name, "meta"), "model.sbs")
    expected = MODELS[name][0].from_pretrained("unpacked")
    assert_close(model(**inputs_of(name)).logits, expected(**inputs_of(name)).logits)
    is_tied = model.lm_head.weight is model.get_input_embeddings().weight
    assert is_tied == (stored != "both different")


@pytest.mark.parametrize("device", ["meta", "cpu"])
def test_what_marian_computes_is_not_missed(device):
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 64}
    stacks = {f"{side}_{key}": n for side in ["encoder", "decoder"] for key, n in sizes.items()}
    config = hf.MarianConfig(vocab_size=96, d_model=64, decoder_start_token_id=0, **IDS, **stacks)
    expected = hf.MarianMTModel(config).eval()
    expected.save_pretrained("folder")
    with torch.device(device):
        model = packmat.torch.load(hf.MarianMTModel(config), "folder")
    inputs = {"input_ids": TOKENS, "decoder_input_ids": TOKENS}
    assert_close(model(**inputs).logits, expected(**inputs).logits)


def test_a_weight_that_may_be_missing_does_not_get_random_values():
    tensors = make("llama").state_dict()
    del tensors["lm_head.weight"]
    packmat.pack(tensors, "model.sbs")
    model = make("llama", "meta")
    model._keys_to_ignore_on_load_missing = ["lm_head"]
    with pytest.raises(packmat.Error, match="'lm_head.weight', which would get random values"):
        packmat.torch.load(model, "model.sbs")


def test_a_batch_norm_needs_no_counter():
    norm = torch.nn.BatchNorm1d(4)
    norm(torch.randn(8, 4))
    tensors = {key: value for key, value in norm.state_dict().items() if "tracked" not in key}
    packmat.pack(tensors, "model.sbs")
    x = torch.randn(2, 4)
    model = packmat.torch.load(torch.nn.BatchNorm1d(4, device="meta"), "model.sbs")
    assert_close(model(x), norm.eval()(x))


def test_a_file_fits_the_model_with_a_head_and_without():
    whole = make("gpt2")
    packmat.pack(whole.transformer.state_dict(), "base.sbs", codec="f32", transpose=CONV1D)
    model = packmat.torch.load(make("gpt2", "meta"), "base.sbs")
    assert_close(model(TOKENS).logits, whole(TOKENS).logits)

    packmat.pack(whole.state_dict(), "whole.sbs", codec="f32", transpose=CONV1D)
    with pytest.warns(packmat.Note, match="no use for 'lm_head.weight'"):
        base = packmat.torch.load(make("gpt2", "meta").transformer, "whole.sbs")
    assert_close(base(TOKENS)[0], whole.transformer(TOKENS)[0])


def test_a_gguf_file_gives_the_references_logits(samples):
    folder = samples / "gguf/models/llama"
    with torch.device("meta"):
        config = hf.AutoConfig.from_pretrained(folder)
        model = hf.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    packmat.torch.load(model, folder / "model.gguf")
    reference = hf.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    assert_close(model(TOKENS).logits, reference(TOKENS).logits)


def test_float_weights_are_never_allocated():
    pack_model("llama")
    model = make("llama", "meta")
    with torch.profiler.profile(profile_memory=True) as profile:
        packmat.torch.load(model, "model.sbs")
    assert 0 < max(event.cpu_memory_usage for event in profile.events()) < 4 * 64 * 64
    matrices = [weight for weight in model.parameters() if weight.dim() == 2]
    assert {type(weight).__name__ for weight in matrices} == {"PackedWeight"}


@pytest.fixture
def layer():
    packmat.pack(torch.nn.Linear(512, 1024).state_dict(), "layer.sbs")
    return packmat.torch.load(torch.nn.Linear(512, 1024, device="meta"), "layer.sbs")


def decoded_weight():
    return torch.from_numpy(packmat.open("layer.sbs")["weight"].numpy())


def test_neither_loading_nor_a_product_decodes_into_numpy(layer):
    tracemalloc.start()
    packmat.torch.load(layer, "layer.sbs")(torch.ones(512))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 512 * 1024


def torchs_transformer(device="cpu"):
    sizes = {"num_encoder_layers": 1, "num_decoder_layers": 1, "dim_feedforward": 96}
    return torch.nn.Transformer(64, 2, **sizes, batch_first=True, device=device).eval()


def test_torchs_own_transformer_runs_without_decoding():
    packmat.pack(torchs_transformer().state_dict(), "model.sbs")
    model = packmat.torch.load(torchs_transformer("meta"), "model.sbs")
    expected = torchs_transformer()
    file = packmat.open("model.sbs")
    expected.load_state_dict({name: torch.tensor(file[name].numpy()) for name in file})
    source, target = torch.randn(2, 5, 64), torch.randn(2, 3, 64)
    for mode in torch.no_grad, torch.inference_mode, torch.enable_grad:
        with mode():
            assert_close(model(source, target), expected(source, target))


def test_other_types_layouts_and_precisions(layer):
    x = torch.randn(512, 3, 2).permute(2, 1, 0)
    expected = x @ decoded_weight().T + layer.bias
    assert_close(layer(x), expected)
    assert layer(x[:0]).shape == (0, 3, 1024)
    assert_close(copy.deepcopy(layer).bfloat16()(x.bfloat16()), expected.bfloat16(), 1e-2)
    rounding = packmat.torch.load(layer, "layer.sbs", precision="int8")
    assert_close(rounding(x), expected, 2e-2)
    assert not rounding(x).allclose(expected, atol=1e-5)


COUNT_THREADS = """
import os, sys, torch, packmat.torch
layer = packmat.torch.load(torch.nn.Linear(512, 1024, device="meta"), "layer.sbs")
x = torch.ones(4, 512)
for threads in 1, 7:
    torch.set_num_threads(threads)
    before = set(os.listdir("/proc/self/task"))
    layer(x)
    print(len(set(os.listdir("/proc/self/task")) - before))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it counts threads in /proc")
@pytest.mark.skipif(not torch.backends.openmp.is_available(), reason="torch has no OpenMP")
def test_products_take_torchs_threads(layer):
    program = subprocess.run([sys.executable, "-c", COUNT_THREADS], capture_output=True, check=True)
    # OpenMP counts the calling thread. A pool of packmat's own would start seven.
    assert program.stdout.split() == [b"0", b"6"]


RECORDERS = {
    "trace": torch.jit.trace,
    "make_fx": lambda model, x: make_fx(model)(x),
    "make_fx before dispatch": lambda model, x: make_fx(model, pre_dispatch=True)(x),
    "functionalize": lambda model, x: torch.func.functionalize(model)(x),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("recorder", RECORDERS)
def test_a_recording_is_refused(layer, recorder):
    table = packmat.torch.load(torch.nn.Embedding(1024, 512), "layer.sbs")
    for model, x in (layer, torch.ones(2, 512)), (table, torch.tensor([3])):
        with torch.no_grad(), pytest.raises(RuntimeError, match="cannot be traced"):
            RECORDERS[recorder](model, x)


def test_sharing_and_lending_a_weight_give_its_values(layer):
    x = torch.randn(512)
    expected = layer(x)
    assert layer.share_memory()(x).equal(expected)
    assert torch.from_dlpack(layer.weight.detach()).equal(decoded_weight())
    assert torch.from_dlpack(layer.weight.detach()[1][2:]).equal(decoded_weight()[1][2:])
    with pytest.raises(RuntimeError):
        torch.utils.dlpack.to_dlpack(layer.weight)


def test_an_ordinary_tensor_that_is_given_a_packed_weight_as_its_data_raises(layer):
    plain = torch.zeros(layer.weight.shape)
    plain.data = layer.weight
    for use in plain.sum, plain.numpy, plain.zero_:
        with pytest.raises(RuntimeError, match="lies in a packed file"):
            use()
    with pytest.warns(packmat.Note, match="decoded whole"):
        plain.data = layer.weight.clone()
    assert plain.equal(decoded_weight())


def test_a_pickled_model_stays_packed_and_gives_the_same_results():
    pack_model("gpt2", codec="tcq4")
    model = packmat.torch.load(make("gpt2", "meta"), "model.sbs", precision="int8")
    twin = pickle.loads(pickle.dumps(model))
    assert repr(twin.lm_head.weight) == repr(model.lm_head.weight)
    assert twin.lm_head.weight is twin.transformer.wte.weight
    assert twin(TOKENS).logits.equal(model(TOKENS).logits)


def test_a_gradient_is_refused(layer):
    for y in layer(torch.ones(512)), torch.ones(512) @ layer.weight.T:
        with pytest.raises(RuntimeError, match="is for inference"):
            y.sum().backward()
    layer.requires_grad_(False)
    with pytest.raises(RuntimeError, match="is for inference"):
        layer(torch.ones(512, requires_grad=True)).sum().backward()
    with torch.no_grad(), forward_ad.dual_level(), pytest.raises(RuntimeError, match="inference"):
        layer(forward_ad.make_dual(torch.ones(512), torch.ones(512)))


def test_a_weight_can_be_read_but_not_changed(layer):
    weight, expected = layer.weight, decoded_weight()
    with torch.no_grad():
        assert weight[torch.tensor([-1, 3])].equal(expected[[-1, 3]])
        assert weight[2:9:3].equal(expected[2:9:3])
        assert weight[-2].numpy().tolist() == expected[-2].tolist()
        assert (
            f"{copy.deepcopy(weight[1])[2]:.3f}" == f"{weight[1][2]:.3f}" == f"{expected[1, 2]:.3f}"
        )
        assert (weight[:4].T[1:3] * 2).equal(expected[:4].T[1:3] * 2)
        with pytest.warns(packmat.Note, match="decoded whole"):
            assert torch.cat([weight, weight * 2]).equal(torch.cat([expected, expected * 2]))
        for change in [
            weight.zero_,
            weight.data.normal_,
            weight.data[3].zero_,
            weight[:5].view(-1)[7:].zero_,
            lambda: weight.__setitem__(0, 1),
            lambda: setattr(weight, "data", expected),
        ]:
            with pytest.raises(RuntimeError, match="cannot be changed"):
                change()
    with pytest.raises(RuntimeError, match="only on the CPU"):
        layer.to("meta")
    saved = io.BytesIO()
    torch.save(layer.state_dict(), saved)
    assert torch.load(io.BytesIO(saved.getvalue()))["weight"].equal(expected)


def test_wrong_inputs_raise(layer):
    with pytest.raises(packmat.Error, match="inputs of 512 values, not 256"):
        layer(torch.ones(2, 256))
    with pytest.warns(packmat.Note, match="no use for 'bias'"):
        table = packmat.torch.load(torch.nn.Embedding(1024, 512), "layer.sbs")
    for row in -1, 1024, 1 << 32:
        with pytest.raises(IndexError, match=f"row {row} is not among the 1024"):
            table(torch.tensor([row]))


def test_a_model_that_does_not_fit_stays_as_it_was(layer):
    with_blank = torch.nn.Linear(512, 1024)
    with_blank.register_buffer("blank", torch.empty(3, device="meta"), persistent=False)
    for model, message in [
        (torch.nn.Linear(512, 1000), r"is \[1024, 512\], but the model needs \[1000, 512\]"),
        (torch.nn.Sequential(torch.nn.Linear(512, 1024)), "lacks '0.weight' and 1 more"),
        (with_blank, "the buffer 'blank' is on the meta device"),
    ]:
        with pytest.raises(packmat.Error, match=message):
            packmat.torch.load(model, "layer.sbs")
        assert {type(weight) for weight in model.parameters()} == {torch.nn.Parameter}


def test_a_state_dict_in_bf16_is_packed_as_it_is():
    values = torch.randn(4, 6).bfloat16().T
    packmat.pack({"w": values}, "w.sbs", codec="keep")
    tensor = packmat.open("w.sbs")["w"]
    assert tensor.codec == "bf16"
    np.testing.assert_array_equal(tensor.numpy(), values.float())


@pytest.mark.parametrize("diagonal", [False, True])
def test_statistics_are_the_mean_of_outer_products(diagonal):
    model = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(8, 4))
    batches = [torch.randn(2, 5, 8), torch.randn(8)]
    packmat.torch.calibrate(model, iter(batches), "stats.safetensors", diagonal=diagonal)
    x = torch.cat([batch.view(-1, 8) for batch in batches]).double()
    expected = x.T @ x / 11
    found = packmat.open("stats.safetensors")["1.weight"].numpy()
    np.testing.assert_allclose(found, expected.diag() if diagonal else expected, atol=1e-6)
    assert model.training and not model[1]._forward_pre_hooks


def test_a_massive_input_counts_for_a_hundred_in_a_diagonal():
    inputs = torch.tensor([[0, 1e5]] + [[1, 0]] * 199)
    model = torch.nn.Linear(2, 4)
    packmat.torch.calibrate(model, [inputs, 0 * inputs], "stats.safetensors", diagonal=True)
    found = packmat.open("stats.safetensors")["weight"].numpy()
    np.testing.assert_allclose(found, [199 / 400, 100 / 400], rtol=1e-5)


def test_padding_is_left_out_and_equal_inputs_are_stored_once():
    model = make("bert")
    mask = torch.tensor([[1, 1, 1, 0, 0]])
    packmat.torch.calibrate(model, [{"input_ids": TOKENS[:1], "attention_mask": mask}], "a")
    packmat.torch.calibrate(model, [(TOKENS[:1, :3],)], "b")
    padded, plain = packmat.open("a"), packmat.open("b")
    for name in plain:
        np.testing.assert_allclose(padded[name].numpy(), plain[name].numpy(), atol=1e-4)
    attention = "bert.encoder.layer.0.attention.self"
    assert plain.metadata[f"{attention}.key.weight"] == f"{attention}.query.weight"


def test_an_encoders_mask_is_not_the_decoders():
    model = make("t5")
    mask = torch.tensor([[1, 1, 1, 0, 0]] * 2)
    batch = {"input_ids": TOKENS + 1, "attention_mask": mask, "decoder_input_ids": TOKENS}
    packmat.torch.calibrate(model, [batch], "stats.safetensors")
    for stack, tokens in ("encoder", TOKENS[:, :3] + 1), ("decoder", TOKENS):
        x = getattr(model, stack).block[0].layer[0].layer_norm(model.shared(tokens))
        x = x.detach().flatten(0, 1)
        found = packmat.open("stats.safetensors")[f"{stack}.block.0.layer.0.SelfAttention.q.weight"]
        np.testing.assert_allclose(found.numpy(), x.T @ x / len(x), atol=1e-5)


def test_padding_is_left_out_of_flattened_inputs():
    model = hf.OPTModel(hf.OPTConfig(**SIZES, ffn_dim=64))
    mask = torch.tensor([[1, 1, 1, 0, 0]] * 2)
    packmat.torch.calibrate(model, [{"input_ids": TOKENS, "attention_mask": mask}], "a")
    packmat.torch.calibrate(model, [TOKENS[:, :3]], "b")
    padded, plain = (packmat.open(file)["decoder.layers.0.fc1.weight"].numpy() for file in "ab")
    np.testing.assert_allclose(padded, plain, atol=1e-4)


@pytest.mark.parametrize("width", [8, 6])
def test_statistics_of_torchs_attention(width):
    attention = torch.nn.MultiheadAttention(8, 2, kdim=width, vdim=width, batch_first=True)
    torch.nn.init.normal_(attention.out_proj.bias)
    query, key, value = torch.randn(1, 5, 8), torch.randn(1, 5, width), torch.randn(1, 5, width)
    packmat.torch.calibrate(attention, [(query, key, value)], "stats.safetensors")
    found = packmat.open("stats.safetensors")

    x = torch.cat([query, key, value]).view(15, 8) if width == 8 else key[0]
    name = "in_proj_weight" if width == 8 else "k_proj_weight"
    np.testing.assert_allclose(found[name].numpy(), x.T @ x / len(x), atol=1e-5)
    # The outputs follow from the inputs of the last matrix.
    with torch.no_grad():
        y = attention(query, key, value)[0][0] - attention.out_proj.bias
        weight, moments = attention.out_proj.weight, torch.tensor(found["out_proj.weight"].numpy())
        assert_close(weight @ moments @ weight.T, y.T @ y / 5)


@pytest.mark.parametrize("name", ["gpt2", "t5"])
def test_a_calibration_covers_the_checkpoint_and_helps(name):
    exact, inputs = make(name), inputs_of(name)
    packmat.torch.calibrate(exact, [inputs], "stats.safetensors")
    # Without its head, as GPT-2's real checkpoint is.
    tensors = dict(exact.base_model.named_parameters())
    options = {"codec": "tcq3"}
    errors = []
    for calibration in None, "stats.safetensors":
        report = pack_quietly(tensors, "model.sbs", calibration=calibration, **options)
        model = packmat.torch.load(make(name, "meta"), "model.sbs")
        errors.append((model(**inputs).logits - exact(**inputs).logits).norm())
    assert errors[1] < 0.8 * errors[0]
    assert not [note for note in report["notes"] if "lacks" in note]


def test_a_calibration_of_nothing_is_refused():
    with pytest.raises(packmat.Error, match="nothing to record"):
        packmat.torch.calibrate(torch.nn.Linear(2, 2), [], "stats.safetensors")
    with pytest.raises(packmat.Error, match="on the meta device"):
        packmat.torch.calibrate(torch.nn.Linear(2, 2, device="meta"), [], "stats.safetensors")
    with pytest.raises(FileNotFoundError):
        packmat.torch.calibrate(torch.nn.Linear(2, 2), [None], "nowhere/stats.safetensors")
    assert os.listdir() == []


def test_a_calibration_of_a_few_inputs_draws_a_note():
    model = torch.nn.Linear(2, 2)
    with pytest.warns(packmat.Note, match="on only 5 tokens"):
        packmat.torch.calibrate(model, [torch.randn(5, 2)], "stats.safetensors")
    with warnings.catch_warnings(action="error"):
        packmat.torch.calibrate(model, [torch.randn(300, 2)], "stats.safetensors")


def test_an_overflow_in_a_calibration_names_its_layer():
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Linear(64, 64)).half()
    model[0].weight.data[5] = 2000
    with pytest.raises(packmat.Error, match="inputs of '1.weight' overflow"):
        packmat.torch.calibrate(model, [torch.ones(1, 64).half()], "stats.safetensors")
    assert os.listdir() == []


def test_a_calibration_does_not_replace_its_model(layer):
    make("llama").save_pretrained("folder")
    llama = hf.AutoModelForCausalLM.from_pretrained("folder")
    for model, batch, path in [
        (layer, torch.ones(512), "layer.sbs"),
        (llama, TOKENS, "folder/model.safetensors"),
    ]:
        with pytest.raises(packmat.Error, match="one of the inputs"):
            packmat.torch.calibrate(model, [batch], path)
