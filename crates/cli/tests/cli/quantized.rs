//! Checkpoints that are quantized already.

use packmat_tensor::{Bytes, DType, Entry};
use serde_json::{Value, json};

use crate::{Desk, entry, waves};

/// Bytes of E4M3 and their values, worked out by hand.
const E4M3: [(u8, f32); 7] = [
    (0x38, 1.0),
    (0xBC, -1.5),
    (0x7E, 448.0),
    (0x01, 1.0 / 512.0),
    (0x00, 0.0),
    (0xC5, -3.25),
    (0x08, 1.0 / 64.0),
];

fn fp8(name: &str, shape: &[usize]) -> Entry {
    let bytes: Vec<u8> =
        E4M3.iter().map(|&(byte, _)| byte).cycle().take(shape.iter().product()).collect();
    Entry::from_bytes(name, DType::F8E4M3, shape, Bytes::new(bytes)).unwrap()
}

/// The scales 1, 2, 3, …
fn counting(name: &str, shape: &[usize]) -> Entry {
    entry(name, shape, (1..=shape.iter().product::<usize>()).map(|scale| scale as f32).collect())
}

#[test]
fn each_kind_of_fp8_has_its_values() {
    let desk = Desk::new();
    let inf = f32::INFINITY;
    let nan = f32::NAN;
    for (dtype, expected) in [
        (DType::F8E4M3, [2f32.powi(-9), 1.5, 384.0, nan, -0.0]),
        (DType::F8E5M2, [2f32.powi(-16), 1.0, inf, nan, -0.0]),
        (DType::F8E4M3Fnuz, [2f32.powi(-10), 0.75, 192.0, 240.0, nan]),
        (DType::F8E5M2Fnuz, [2f32.powi(-17), 0.5, 32_768.0, 57_344.0, nan]),
    ] {
        desk.save(
            "in",
            [Entry::from_bytes("w", dtype, [5], Bytes::new([0x01, 0x3C, 0x7C, 0x7F, 0x80]))
                .unwrap()],
        );
        desk.run("unpack in -o out --dtype f32");
        assert_eq!(desk.open("out").entries()[0].dtype(), DType::F32);
        assert_eq!(format!("{:?}", desk.floats("out")), format!("{expected:?}"), "{dtype}");
    }
}

#[test]
fn fp8_is_decoded_with_its_scales() {
    /// The scale of a row and a column.
    type Scale = fn(usize, usize) -> usize;
    let desk = Desk::new();
    let exponents =
        entry("l.weight_scale", &[4, 2], vec![127u8, 128, 129, 130, 131, 132, 133, 134]);
    let cases: [(&[usize], Entry, Value, Scale); 8] = [
        (&[5, 9], entry("l.weight_scale", &[], vec![3f32]), json!(null), |_, _| 3),
        (&[5, 9], entry("l.scale_weight", &[1], vec![3f32]), json!(null), |_, _| 3),
        (&[5, 5], counting("l.weight_scale", &[5]), json!(null), |row, _| row + 1),
        (&[5, 9], counting("l.weight_scale", &[5, 1]), json!(null), |row, _| row + 1),
        (&[200, 300], counting("l.weight_scale_inv", &[2, 3]), json!(null), |row, col| {
            row / 128 * 3 + col / 128 + 1
        }),
        (&[5, 9], counting("l.weight_scale_inv", &[2, 3]), json!([3, 4]), |row, col| {
            row / 3 * 3 + col / 4 + 1
        }),
        (&[3, 4, 6], counting("l.weight_scale_inv", &[3, 2, 2]), json!([2, 3]), |row, col| {
            row / 2 * 2 + col / 3 + 1
        }),
        (&[4, 64], exponents, json!(null), |row, col| 1 << (2 * row + col / 32)),
    ];
    for (shape, scales, block, scale) in cases {
        desk.save(
            "model/model.safetensors",
            [fp8("l.weight", shape), scales, counting("l.input_scale", &[])],
        );
        let quantization = json!({ "quant_method": "fp8", "weight_block_size": block });
        desk.write(
            "model/config.json",
            json!({ "dtype": "bfloat16", "quantization_config": quantization }).to_string(),
        );
        let cols = shape[shape.len() - 1];
        let value = |index: usize| E4M3[index % 7].1 * scale(index / cols, index % cols) as f32;
        let expected: Vec<f32> = (0..shape.iter().product()).map(value).collect();

        desk.run("pack model -o kept.sbs");
        desk.assert_same_tensors("model", "kept.sbs");
        desk.run("unpack kept.sbs -o wide/ --dtype f32");
        desk.run("pack model -o named.sbs --codec f32");
        for (decoded, dtype) in [("wide", "float32"), ("named.sbs", "bfloat16")] {
            assert_eq!(desk.names(decoded), ["l.weight"]);
            assert!(desk.floats(decoded) == expected, "{shape:?} {block}");
            assert_eq!(
                desk.json(&format!("inspect {decoded}"))["config"],
                json!({ "dtype": dtype })
            );
            assert_eq!(desk.json(&format!("diff model {decoded}"))["equal"], true);
        }
        assert_eq!(desk.open("named.sbs").entries()[0].source_dtype(), DType::Bf16);
    }
}

#[test]
fn scales_that_are_missing_or_do_not_fit_are_refused() {
    let desk = Desk::new();
    desk.save("model/model.safetensors", [fp8("l.weight", &[4, 8])]);
    desk.notes_all("pack model --dry-run", &["FP8", "name a codec"]);
    desk.notes_all("pack model --dry-run --tensor l.weight=i8", &["without scales", "requantized"]);
    desk.write("model/config.json", r#"{"quantization_config": {"quant_method": "fp8"}}"#);
    desk.fails("pack model --dry-run --codec i8", &["\"l.weight\"", "scales"]);
    desk.save(
        "model/model.safetensors",
        [fp8("l.weight", &[4, 8]), counting("l.weight_scale", &[5, 1])],
    );
    desk.fails("unpack model -o out/ --dtype bf16", &["\"l.weight\"", "[5, 1]", "do not fit"]);
    desk.save("quanto", [fp8("l.weight._data", &[4, 8]), counting("l.weight._scale", &[4, 1])]);
    desk.fails("unpack quanto -o out --dtype bf16", &["l.weight._scale", "does not know"]);
}

#[test]
fn fp8_checkpoints_that_differ_only_in_an_activation_scale_are_not_equal() {
    let desk = Desk::new();
    for (name, scale) in [("a", 1f32), ("b", 2.0)] {
        let for_inputs = entry("l.input_scale", &[], vec![scale]);
        desk.save(name, [fp8("l.weight", &[4, 8]), counting("l.weight_scale", &[]), for_inputs]);
    }
    assert_eq!(desk.json("diff a b")["equal"], false);
    desk.notes_all("pack a --dry-run --codec i8 --tensor l.weight=f32", &["become f32"]);
}

#[test]
fn floats_under_a_stale_config_are_compressed() {
    let desk = Desk::new();
    desk.save("model/model.safetensors", [waves("l.weight", &[8, 64])]);
    desk.write("model/config.json", r#"{"quantization_config": {"quant_method": "gptq"}}"#);
    assert_eq!(desk.json("pack model --dry-run")["tensors"][0]["codec"], "i8");
}

#[test]
fn other_schemes_are_copied_exactly() {
    let desk = Desk::new();
    let integers = |name| entry(name, &[8, 8], vec![7i32; 64]);
    let bytes = |name| entry(name, &[64, 1], vec![7u8; 64]);
    for (tensors, config, scheme) in [
        ([integers("l.qweight"), waves("l.scales", &[2, 8])], "{}", "GPTQ"),
        (
            [integers("l.x"), waves("l.y", &[2, 8])],
            r#"{"quantization_config": {"quant_method": "awq"}}"#,
            "awq",
        ),
        ([bytes("l.weight"), waves("l.weight.absmax", &[8])], "{}", "bitsandbytes"),
        ([bytes("l.up_blocks"), bytes("l.up_scales")], "{}", "MXFP4"),
        // The weights of NVFP4 are bytes, and only its scales are FP8.
        ([bytes("l.weight"), fp8("l.weight_scale", &[8, 2])], "{}", "quantized already"),
    ] {
        desk.save(
            "model/model.safetensors",
            tensors.into_iter().chain([waves("lm_head.weight", &[8, 64])]),
        );
        desk.write("model/config.json", config);
        for command in [
            "pack model -o out.sbs",
            "pack model -o out.sbs --codec nuq",
            "unpack model -o out/ --dtype bf16",
        ] {
            desk.notes_all(command, &[scheme, "copied exactly"]);
            let output = command.split(' ').nth(3).unwrap();
            desk.assert_same_tensors("model", output);
            assert_eq!(desk.json(&format!("diff model {output}"))["files_equal"], true);
        }
        desk.run("pack model -o out.sbs --tensor lm_head.weight=i8");
        assert_eq!(desk.open("out.sbs").get("lm_head.weight").unwrap().dtype(), DType::I8);
    }
}

#[test]
fn fp8_is_transposed_only_once_it_is_decoded() {
    let desk = Desk::new();
    desk.save("in", [fp8("l.weight", &[256, 256]), counting("l.weight_scale_inv", &[2, 2])]);
    desk.fails("pack in -o out.sbs --transpose *weight*", &["FP8", "codec"]);
    desk.run("pack in -o out.sbs --transpose *weight* --codec f32");
    desk.run("unpack out.sbs -o back --dtype f32");
    desk.run("unpack in -o expected --dtype f32");
    desk.assert_same_tensors("back", "expected");
}

#[test]
fn fp8_is_not_decoded_without_a_part_of_its_scheme() {
    let desk = Desk::new();
    let tensors = || [fp8("l.weight", &[4, 8]), counting("l.weight_scale", &[4, 1])];
    let config = |locations: &[&str]| {
        let uses = Vec::from_iter(locations.iter().map(|location| json!({ "location": location })));
        let transforms = json!({ "config_groups": { "v": { "type": "hadamard", "apply": uses } } });
        json!({ "quantization_config": { "quant_method": "compressed-tensors", "transform_config": transforms } })
    };
    desk.save("model/model.safetensors", tensors());
    desk.write("model/config.json", config(&["weight_output", "weight_input"]).to_string());
    desk.run("unpack model --dtype f32 -o plain/");

    desk.write("model/config.json", config(&["input", "weight_input"]).to_string());
    for command in
        ["unpack model --dtype bf16 -o out/", "pack model --dry-run --codec i8", "diff model plain"]
    {
        desk.fails(command, &["transform_config"]);
    }
    desk.run("pack model -o kept.sbs");
    assert_eq!(desk.json("diff model kept.sbs")["equal"], true);

    for leaf in ["weight_zero_point", "pre_quant_scale", "weight_scale_2"] {
        desk.save("in", tensors().into_iter().chain([counting(&format!("l.{leaf}"), &[4, 1])]));
        desk.fails("unpack in --dtype f32 -o out", &[leaf, "does not know"]);
    }
}

#[test]
fn fbgemm_scales_a_down_projection_along_its_outputs() {
    let desk = Desk::new();
    desk.write("model/config.json", r#"{"quantization_config": {"quant_method": "fbgemm_fp8"}}"#);
    for inputs in [4, 8] {
        let scales = counting("experts.down_proj_scale", &[2, 4, 1]);
        desk.save("model/model.safetensors", [fp8("experts.down_proj", &[2, inputs, 4]), scales]);
        desk.run("unpack model --dtype f32 -o out");
        let value = |at: usize| E4M3[at % 7].1 * (at / (inputs * 4) * 4 + at % 4 + 1) as f32;
        assert_eq!(desk.floats("out"), Vec::from_iter((0..2 * inputs * 4).map(value)));
    }
}

#[test]
fn modelopts_own_file_goes_with_the_fp8() {
    let desk = Desk::new();
    desk.save("model/model.safetensors", [fp8("l.weight", &[4, 8])]);
    desk.write("model/config.json", "{}");
    desk.write("model/hf_quant_config.json", r#"{"quantization": {"quant_algo": "FP8"}}"#);
    desk.fails("unpack model --dtype bf16 -o out/", &["modelopt", "scales are not there"]);

    desk.save(
        "model/model.safetensors",
        [fp8("l.weight", &[4, 8]), counting("l.weight_scale", &[])],
    );
    for folder in ["out", "model"] {
        desk.run(&format!("unpack model --dtype bf16 -o {folder}/"));
        assert_eq!(desk.tree(folder), ["config.json", "model.safetensors"]);
    }
}
