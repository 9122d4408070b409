//! Reports that do not flatter, and hints that help.

use serde_json::json;

use crate::{Desk, entry, waves};

#[test]
fn neither_a_counter_nor_a_huge_tensor_flatters_the_summary() {
    let desk = Desk::new();
    let loud = waves("", &[512, 256]).to_f32().unwrap().iter().map(|x| 100.0 * x).collect();
    let matrices = ["a", "b", "c"].map(|name| waves(name, &[16, 256]));
    let others = [
        entry("shared.weight", &[512, 256], loud),
        entry("count", &[], vec![1i64 << 40]),
        waves("v", &[9]),
    ];
    desk.save("in", matrices.into_iter().chain(others));
    let packed = desk.json("pack in -o m.sbs --codec nuq");
    let snrs = packed["tensors"]
        .as_array()
        .unwrap()
        .iter()
        .filter_map(|tensor| tensor["distortion"]["snr_db"].as_f64());
    let expected = -10.0 * (snrs.map(|snr| 10f64.powf(-snr / 10.0)).sum::<f64>() / 4.0).log10();
    assert!(expected < 30.0, "{packed}");

    let compared = desk.json("diff in m.sbs");
    for report in [&packed, &compared] {
        assert!((report["mean_snr_db"].as_f64().unwrap() - expected).abs() < 1e-9, "{report}");
    }
    for command in ["diff in m.sbs", "pack in --dry-run --codec nuq"] {
        assert!(desk.run(command).lines().last().unwrap().contains(&format!("{expected:.2} dB")));
    }
}

#[test]
fn wiping_out_and_requantizing_are_warned_of() {
    let desk = Desk::new();
    let mut values = waves("", &[16, 256]).to_f32().unwrap();
    values[5] = 3e9;
    desk.save("in", [entry("spiky", &[16, 256], values), waves("plain", &[16, 256])]);
    for codec in ["sfp", "nuq"] {
        let notes = desk.notes(&format!("pack in -o m.sbs --tensor *={codec}"));
        assert!(notes.contains("\"spiky\" is wiped out") && !notes.contains("plain"), "{notes}");
        desk.notes_all(&format!("pack in -o m.sbs --codec {codec}"), &["bf16 for \"spiky\""]);
    }
    assert_eq!(desk.notes("pack in --dry-run --prune *=0.1"), "");
    assert_eq!(desk.notes("pack in -o m.sbs --tensor spiky=keep"), "");
    desk.notes_all(
        "pack m.sbs --dry-run --tensor plain=nuq --tensor spiky=keep",
        &["requantized 1 tensor", "i8 to nuq"],
    );
    assert_eq!(desk.notes("pack m.sbs --dry-run --codec f32"), "");
}

#[test]
fn verify_counts_nan_and_infinity() {
    let desk = Desk::new();
    let floats = entry("f", &[4], vec![f32::NAN, 1.0, f32::NEG_INFINITY, f32::NAN]);
    desk.save("in", [entry("d", &[2], vec![1e300, f64::INFINITY]), floats, waves("fine", &[4])]);
    let expected = json!([{ "name": "d", "nans": 0, "infinities": 1 }, { "name": "f", "nans": 2, "infinities": 1 }]);
    assert_eq!(desk.json("verify in")["non_finite"], expected);
    assert!(desk.run("verify in").contains("NaN or infinity in 2 tensors"));
}

#[test]
fn diff_folds_equal_tensors_and_compares_side_files() {
    let desk = Desk::new();
    for (model, value) in [("a", 1f32), ("b", 2.0)] {
        let same = ["same.0", "same.1"].map(|name| waves(name, &[2]));
        desk.save(
            &format!("{model}/model.safetensors"),
            same.into_iter().chain([entry("other", &[], vec![value])]),
        );
        desk.write(&format!("{model}/sub/config.json"), model);
        desk.write(&format!("{model}/{model}.txt"), "");
        desk.write(&format!("{model}/vocab.txt"), "");
    }
    let text = desk.run("diff a b");
    assert!(text.contains("(2 tensors)") && text.contains("sub/config.json"), "{text}");
    assert!(!text.contains("same.0") && !text.contains("vocab.txt"), "{text}");
    let report = desk.json("diff a b");
    let statuses: Vec<_> =
        report["files"].as_array().unwrap().iter().map(|file| &file["status"]).collect();
    assert_eq!(statuses, ["only_in_a", "only_in_b", "bytes_differ", "equal"]);
    assert!(report["files_equal"] == false && report["tensors"].as_array().unwrap().len() == 3);

    let chosen = desk.json("diff a b --only same.*");
    assert!(chosen["equal"] == true && chosen["files_equal"].is_null(), "{chosen}");
    assert_eq!(
        desk.json("inspect a --only *.1 --only other")["tensors"].as_array().unwrap().len(),
        2
    );
    desk.run("unpack b -o one.npy --only other");
    assert_eq!(desk.floats("one.npy"), [2.0]);
}

#[test]
fn common_mistakes_get_a_hint() {
    let desk = Desk::new();
    desk.write("pickled/pytorch_model.bin", "");
    desk.fails("pack pickled -o m.sbs", &["pytorch_model.bin", "save_pretrained"]);
    desk.fails(
        "pack some-owner/some-model-1.5B -o m.sbs",
        &["hf download some-owner/some-model-1.5B"],
    );
    let output = desk.command("inspect pickled/typo").output().unwrap();
    assert!(!String::from_utf8_lossy(&output.stderr).contains("hub"));

    let names = [
        "model.layers.0.mlp.up_proj.weight",
        "model.layers.1.mlp.up_proj.weight",
        "model.norm.weight",
    ];
    desk.save("in", names.map(|name| waves(name, &[2, 2])));
    let hint = "did you mean \"model.layers.1.mlp.up_proj.weight\"";
    for command in [
        "apply in model.layers.1.mlp.up_proj --input x.npy -o y.npy",
        "apply in layers.1.mlp.up_proj.weight --input x.npy -o y.npy",
        "pack in --dry-run --tensor model.layer.1.mlp.up_proj.weight=keep",
        "inspect in --only *.1.mlp.up_porj.weight",
    ] {
        desk.fails(command, &[hint]);
    }
    desk.fails("diff in in --only zzz", &["packmat inspect"]);
}
