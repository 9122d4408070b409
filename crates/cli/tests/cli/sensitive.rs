//! Which tensors are compressed.

use packmat_tensor::{DType, Entry};
use serde_json::json;

use crate::{Desk, entry, waves};

fn mapped(name: &str, shape: &[usize], value: impl Fn(usize, f32) -> f32) -> Entry {
    let waves = waves(name, shape).to_f32().unwrap();
    entry(name, shape, waves.into_iter().enumerate().map(|(index, x)| value(index, x)).collect())
}

#[test]
fn what_is_small_and_sensitive_is_kept_exactly() {
    let desk = Desk::new();
    let causal = |index: usize, _| if index % 32 > index / 32 { f32::NEG_INFINITY } else { 0.0 };
    let tensors = [
        (waves("a.x", &[1, 1, 64]), Some("vector")),
        (waves("b.x", &[64, 1]), Some("vector")),
        (waves("pos_embed", &[1, 17, 64]), Some("broadcast")),
        (waves("mixer.conv1d.weight", &[64, 1, 4]), Some("depthwise filter")),
        (waves("layers.0.mlp.gate.weight", &[8, 64]), Some("router")),
        (waves("block_sparse_moe.router.layer.weight", &[8, 64]), Some("router")),
        (waves("moe/router/kernel", &[64, 8]), Some("router")),
        (waves("router/up.weight", &[8, 64]), None),
        (waves("prompt_embeddings", &[8, 64]), Some("token")),
        (waves("experts.gate_up_proj_bias", &[4, 64]), Some("bias")),
        (waves("attn.relative_attention_bias.weight", &[32, 8]), Some("bias")),
        (waves("l.weight_zero_point", &[4, 64]), Some("scale")),
        (waves("attn.q_norm.weight", &[4, 64]), Some("scale")),
        (waves("mixer.A_log", &[64, 16]), Some("state-space")),
        (waves("decoder.mask_tokens.weight", &[4, 64]), Some("token")),
        (mapped("c.x", &[32, 32], causal), Some("one-signed")),
        (mapped("d.x", &[4, 64], |_, x| x.exp()), Some("one-signed")),
        (waves("layers.0.mlp.gate_proj.weight", &[8, 64]), None),
        (waves("layers.1.mlp.gate.weight", &[513, 513]), None),
        (waves("model.embed_tokens.weight", &[8, 64]), None),
        (waves("upscale.weight", &[8, 8, 3, 3]), None),
        (waves("q.lora_A.weight", &[8, 64]), None),
        (waves("A", &[8, 64]), None),
        (
            mapped("negative_only_at_its_end", &[64, 64], |index, x| {
                if index < 4095 { x.abs() } else { -1.0 }
            }),
            None,
        ),
    ];
    desk.save("in", tensors.iter().map(|(entry, _)| entry.clone()));
    for flags in ["", " --codec sfp", " --codec bf16"] {
        let report = desk.json(&format!("pack in -o m.sbs{flags}"));
        let packed = desk.open("m.sbs");
        for (entry, kind) in &tensors {
            let listed = report["tensors"]
                .as_array()
                .unwrap()
                .iter()
                .find(|listed| listed["name"] == entry.name());
            assert_eq!(listed.unwrap()["kept_as"], json!(kind), "{entry:?}");
            assert_eq!(
                entry.same_bytes(packed.get(entry.name()).unwrap()).unwrap(),
                kind.is_some(),
                "{entry:?}"
            );
        }
        assert!(report["notes"][0].as_str().unwrap().contains("(router)"));
    }
    desk.run("pack in -o m.sbs --tensor *.A_log=i8");
    assert_eq!(desk.open("m.sbs").get("mixer.A_log").unwrap().dtype(), DType::I8);
}

#[test]
fn a_lone_array_gets_what_was_asked() {
    let desk = Desk::new();
    let doubles = entry("x", &[2, 8], vec![0.5f64; 16]);
    for (name, array, flags, codec) in [
        ("gate", waves("x", &[8, 64]), "", "i8"),
        ("embed", waves("x", &[8, 64]), " --codec nuq", "nuq"),
        ("vector", waves("x", &[64]), " --codec sfp", "sfp"),
        ("vector", waves("x", &[64]), "", "f32"),
        ("doubles", doubles.clone(), " --codec i8", "i8"),
        ("doubles", doubles, "", "f64"),
    ] {
        desk.save("in", [array]);
        desk.run(&format!("unpack in -o {name}.npy"));
        assert_eq!(
            desk.json(&format!("pack {name}.npy --dry-run{flags}"))["tensors"][0]["codec"],
            codec,
            "{name}"
        );
    }
}
