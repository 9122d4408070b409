//! The forms in which files hold experts, and what can be wrong with them.

use packmat_formats::gguf;
use packmat_formats::transformer::{Experts, Stack};
use packmat_tensor::{DType, Entry, Store, Tensor, Trellis};
use serde_json::json;

use super::models::{assert_close, edited, keep, with_key};
use super::{rewritten, sample, written};
use crate::{assert_fails, packed};

pub(super) fn of_values(name: &str, shape: &[usize], values: Vec<f32>) -> Entry {
    Entry::new(name, Tensor::from_values(shape, values).unwrap())
}

/// `store` without the tensors whose names hold `part`, and with `added`.
fn exchanged(store: &Store, part: &str, added: impl IntoIterator<Item = Entry>) -> Store {
    let kept = store.entries().iter().filter(|entry| !entry.name().contains(part));
    store.with_entries(kept.cloned().chain(added)).unwrap()
}

/// A stack in which each expert has its matrix of all the `stacks` of a GGUF file in turn.
fn fused(file: &Store, layer: usize, stacks: &[&str], name: &str) -> Entry {
    let stacks = Vec::from_iter(
        stacks
            .iter()
            .map(|stack| file.get(&format!("blk.{layer}.ffn_{stack}_exps.weight")).unwrap()),
    );
    let [experts, rows, cols] = stacks[0].shape()[..] else { panic!("it is no stack") };
    let values = Vec::from_iter(stacks.iter().map(|stack| stack.to_f32().unwrap()));
    let of_expert = |expert: usize| {
        values.iter().flat_map(move |stack| &stack[expert * rows * cols..][..rows * cols])
    };
    of_values(
        name,
        &[experts, stacks.len() * rows, cols],
        (0..experts).flat_map(of_expert).copied().collect(),
    )
}

#[test]
fn the_stacks_that_transformers_holds_in_memory_give_the_same_file() {
    for (model, block) in [("mixtral", ".block_sparse_moe."), ("qwen3moe", ".mlp.")] {
        let file = sample(&format!("models/{model}/model.gguf"));
        let of_layer = |layer: usize| {
            let name = |leaf: &str| format!("model.layers.{layer}.mlp.{leaf}");
            let router = file.get(&format!("blk.{layer}.ffn_gate_inp.weight")).unwrap();
            [
                router.clone().renamed(name("gate.weight")),
                fused(&file, layer, &["gate", "up"], &name("experts.gate_up_proj")),
                fused(&file, layer, &["down"], &name("experts.down_proj")),
            ]
        };
        let checkpoint =
            exchanged(&sample(&format!("models/{model}")), block, (0..2).flat_map(of_layer));
        assert_close(&rewritten(&checkpoint, &keep()), &file);
    }
}

#[test]
fn a_file_may_fuse_gate_and_up_and_give_each_expert_a_scale() {
    let file = sample("models/mixtral/model.gguf");
    let both = fused(&file, 0, &["gate", "up"], "blk.0.ffn_gate_up_exps.weight");
    let changed =
        exchanged(&exchanged(&file, "blk.0.ffn_gate_exps", [both]), "blk.0.ffn_up_exps", []);
    let scales = of_values("blk.1.ffn_down_exps.scale", &[6], vec![1.0, 1.0, 1.0, 1.0, 4.0, 1.0]);
    let found = gguf::to_hugging_face(&exchanged(&changed, ".scale", [scales])).unwrap();

    let plain = gguf::to_hugging_face(&file).unwrap();
    let name = "model.layers.1.block_sparse_moe.experts.4.w2.weight";
    let scaled = plain.get(name).unwrap().clone().with_scale(4.0).unwrap();
    assert_close(&found, &exchanged(&plain, name, [scaled]));

    // A trellis codec interleaves rows, so an engine must get the fused stack whole.
    let packed = Store::from_bytes(packed(&changed, &keep().tensor("*_exps*", Trellis::Tcq4)));
    let (for_engine, config) = gguf::in_place(&packed.unwrap()).unwrap();
    let stacks = Experts::find(&for_engine, &config, 0).unwrap().stacks;
    let mut tensors = stacks.iter().flat_map(Stack::tensors);
    assert!(tensors.all(|tensor| tensor.dtype() == DType::Trellis(Trellis::Tcq4)));
}

#[test]
fn a_checkpoint_with_wrong_experts_is_refused_by_name() {
    let mixtral = || sample("models/mixtral");
    for missing in [
        "layers.1.block_sparse_moe.experts.5.w3",
        "layers.0.block_sparse_moe.experts.0.w1",
        "layers.1.block_sparse_moe.gate",
    ] {
        assert_fails(written(&exchanged(&mixtral(), missing, []), &keep()), missing);
    }
    let name = "model.layers.0.block_sparse_moe.input_linear.weight";
    let granite = sample("models/granitemoe");
    let stack = granite.get(name).unwrap();
    let turned =
        stack.clone().reshaped([stack.shape()[1], stack.shape()[0], stack.shape()[2]]).unwrap();
    assert_fails(written(&exchanged(&granite, name, [turned]), &keep()), name);

    for (model, changes, cause) in [
        ("mixtral", json!({ "num_local_experts": 5 }), "layers.0.block_sparse_moe.gate.weight"),
        ("mixtral", json!({ "num_local_experts": 0 }), "num_local_experts to 0"),
        ("mixtral", json!({ "num_local_experts": 2000 }), "number of experts"),
        ("mixtral", json!({ "num_experts": 7 }), "but num_experts to 7"),
        ("mixtral", json!({ "num_experts_per_tok": 7 }), "only 6 experts"),
        ("mixtral", json!({ "sliding_window": 16 }), "sliding_window"),
        ("qwen3moe", json!({ "norm_topk_prob": null }), "norm_topk_prob"),
        ("qwen3moe", json!({ "decoder_sparse_step": 2 }), "decoder_sparse_step"),
        ("qwen3moe", json!({ "mlp_only_layers": [0] }), "mlp_only_layers"),
        ("granitemoe", json!({ "logits_scaling": 0 }), "logits_scaling"),
    ] {
        let checkpoint = edited(sample(&format!("models/{model}")), "config.json", changes);
        assert_fails(written(&checkpoint, &keep()), cause);
    }
}

#[test]
fn a_file_with_wrong_experts_is_refused_by_name() {
    let file = || sample("models/granitemoe/model.gguf");
    for (key, count, cause) in [
        ("expert_count", 4u32, "blk.0.ffn_gate_inp.weight"),
        ("expert_count", 0, "expert_count is 0"),
        ("expert_count", 5000, "expert_count"),
        ("expert_used_count", 0, "expert_used_count is 0"),
        ("expert_used_count", 6, "expert_used_count is 6"),
        ("expert_gating_func", 2, "expert_gating_func"),
        ("feed_forward_length", 8, "blk.0.ffn_gate_exps.weight"),
    ] {
        assert_fails(
            gguf::to_hugging_face(&with_key(file(), &format!("granitemoe.{key}"), count)),
            cause,
        );
    }
    assert_fails(
        gguf::to_hugging_face(&exchanged(&file(), "blk.1.ffn_up_exps", [])),
        "blk.1.ffn_up_exps.weight",
    );
    let shared = of_values("blk.0.ffn_up_shexp.weight", &[2], vec![0.0; 2]);
    assert_fails(gguf::to_hugging_face(&exchanged(&file(), "shexp", [shared])), "ffn_up_shexp");
}
