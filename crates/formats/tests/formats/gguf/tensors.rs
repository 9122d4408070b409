//! The tensors that llama.cpp has rules of its own for.

use packmat_formats::checkpoint;
use packmat_formats::gguf::{self, Metadata};
use packmat_tensor::{Codec, DType, Entry, Ggml, PackOptions, Store, Tensor};

use super::{rewritten, sample, written};
use crate::assert_fails;

fn model_of(architecture: &str, names: &[&str]) -> Store {
    let values = Vec::from_iter((0..64 * 32).map(|index| (index as f32).sin()));
    let entry =
        |name: &&str| Entry::new(*name, Tensor::from_values([64, 32], values.clone()).unwrap());
    let mut store = Store::default().with_entries(names.iter().map(entry)).unwrap();
    let mut metadata = Metadata::default();
    metadata.insert("general.architecture", architecture);
    metadata.attach_to(&mut store);
    store
}

#[test]
fn what_llama_cpp_never_quantizes_is_kept() {
    let kept = [
        "blk.0.ssm_conv1d.weight",
        "blk.0.shortconv.conv.weight",
        "blk.0.ssm_a",
        "blk.0.time_mix_w1.weight",
        "blk.0.laurel_l.weight",
        "v.patch_embd.weight",
        "position_embd.weight",
        "token_types.weight",
    ];
    let in_one_architecture = "blk.0.attn_k_b.weight";
    let quantized = ["blk.0.ffn_up.weight", "blk.0.time_mix_key.weight", in_one_architecture];
    let model = model_of("any", &[&kept[..], &quantized].concat());
    let file = rewritten(&model, &PackOptions::default());
    let for_sbs = checkpoint::for_packing(&model, &PackOptions::default()).unwrap().options;
    for entry in model.entries() {
        let types = [file.get(entry.name()).unwrap().dtype(), for_sbs.dtype_for(entry).unwrap()];
        let expected = if kept.contains(&entry.name()) {
            [DType::F32; 2]
        } else {
            [DType::Ggml(Ggml::Q8_0), DType::I8]
        };
        assert_eq!(types, expected, "{entry:?}");
    }
    let glm = rewritten(&model_of("glm5-next", &[in_one_architecture]), &PackOptions::default());
    assert_eq!(glm.entries()[0].dtype(), DType::F32);
}

#[test]
fn filters_norms_and_parameters_are_f32_or_refused() {
    for name in ["blk.0.ssm_conv1d.weight", "blk.0.ssm_a", "blk.0.attn_norm.weight"] {
        let model = model_of("mamba", &[name]);
        assert_fails(written(&model, &PackOptions::default().tensor("*", Codec::F16)), "in f32");
        let rounded =
            model.with_entries([model.entries()[0].decoded(DType::Bf16).unwrap()]).unwrap();
        assert_eq!(rewritten(&rounded, &PackOptions::default()).entries()[0].dtype(), DType::F32);
    }
}

#[test]
fn the_scale_of_a_matrixs_inputs_plays_no_part() {
    let mut file = sample("models/llama/model.gguf");
    let expected = gguf::to_hugging_face(&file).unwrap();
    file.insert(Entry::new(
        "blk.0.ffn_up.input_scale",
        Tensor::from_values([1], vec![2f32]).unwrap(),
    ))
    .unwrap();
    let found = gguf::to_hugging_face(&file).unwrap();
    assert!(
        expected
            .entries()
            .iter()
            .all(|entry| entry.same_values(found.get(entry.name()).unwrap()).unwrap())
    );
}
