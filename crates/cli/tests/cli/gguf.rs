//! Every command on GGUF files.

use std::path::Path;

use serde_json::json;

use crate::{Desk, waves};

fn with_samples(names: &[&str]) -> Desk {
    let desk = Desk::new();
    let samples = Path::new(env!("CARGO_MANIFEST_DIR")).join("../formats/tests/data/gguf");
    for name in names {
        desk.write(name, std::fs::read(samples.join(name)).unwrap());
    }
    desk
}

fn with_checkpoint() -> Desk {
    let files = ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"];
    let files = files.map(|file| format!("models/llama/{file}"));
    with_samples(&[&files.each_ref().map(String::as_str)[..], &["imatrix/imatrix.dat"]].concat())
}

#[test]
fn inspect_shows_the_keys_with_their_types() {
    let desk = with_samples(&["metadata.gguf"]);
    let report = desk.json("inspect metadata.gguf");
    assert_eq!([&report["format"], &report["files"]], [&json!("gguf"), &json!([])]);
    let keys = report["gguf_metadata"].as_array().unwrap();
    assert!(keys.contains(&json!({ "key": "one.u64", "type": "u64", "value": u64::MAX })));
    assert!(keys.contains(&json!({ "key": "many.i8", "type": "[i8]", "value": [-128, 127, 0] })));
    assert!(desk.run("inspect metadata.gguf").contains("[-128, 127, 0]"));
}

#[test]
fn the_other_commands_take_a_gguf_file() {
    let desk = with_samples(&["quantized.gguf", "quantized.safetensors"]);
    assert!(desk.run("verify quantized.gguf").contains("ok: 20 tensors"));
    assert_eq!(desk.json("bench quantized.gguf")["matrices"], 20);
    desk.run("unpack quantized.gguf --only Q4_K -o w.npy");
    let weights = desk.open("quantized.safetensors").get("Q4_K").unwrap().to_f32().unwrap();
    assert_eq!(desk.floats("w.npy"), weights);

    desk.save_npy(
        "x.npy",
        "{'descr': '<f4', 'fortran_order': False, 'shape': (512,)}",
        &1f32.to_le_bytes().repeat(512),
    );
    desk.run("apply quantized.gguf Q4_K --input x.npy -o y.npy");
    let sum: f32 = weights[..512].iter().sum();
    assert!((desk.floats("y.npy")[0] - sum).abs() < 1e-5);

    desk.run("average quantized.gguf quantized.gguf -o mean.gguf");
    assert_eq!(desk.json("inspect mean.gguf")["format"], "gguf");
    assert_eq!(desk.open("mean.gguf").get("Q4_K").unwrap().to_f32().unwrap(), weights);
    desk.run("diff quantized.gguf mean.gguf");
}

#[test]
fn types_of_activations_are_copied_and_otherwise_refused_by_name() {
    let desk = with_samples(&["opaque.gguf"]);
    desk.run("pack opaque.gguf -o copy.sbs");
    desk.run("pack copy.sbs -o copy.gguf");
    assert!(desk.read("copy.gguf") == desk.read("opaque.gguf"));
    desk.notes_all("verify opaque.gguf", &["not checked"]);
    desk.fails("unpack opaque.gguf --only Q8_K -o w.npy", &["opaque.gguf", "q8_k"]);
    desk.fails("pack opaque.gguf --codec q4_0 -o more.gguf", &["cannot read their values"]);
}

#[test]
fn a_checkpoint_goes_into_a_gguf_file_and_comes_back() {
    let desk = with_checkpoint();
    desk.run("pack models/llama -o m.GGUF --codec BF16");
    desk.notes_all("unpack m.GGUF -o plain/", &["--hf"]);
    desk.run("unpack m.GGUF --hf --dtype bf16 -o back/");
    let files = [
        "config.json",
        "generation_config.json",
        "model.safetensors",
        "tokenizer.json",
        "tokenizer_config.json",
    ];
    assert_eq!(desk.tree("back"), files);
    let back = desk.open("back");
    for entry in desk.open("models/llama").entries() {
        assert!(entry.same_bytes(back.get(entry.name()).unwrap()).unwrap(), "{entry:?}");
    }
    assert_eq!(desk.json("diff models/llama m.GGUF")["equal"], true);
    // The keys travel with a folder that has llama.cpp's names.
    desk.run("pack plain -o again.gguf --codec keep");
    desk.assert_same_tensors("m.GGUF", "again.gguf");
}

#[test]
fn pack_says_which_rows_got_another_type() {
    let desk = with_checkpoint();
    let pack = "pack models/llama -o m.gguf --codec q4_k --calibration imatrix/imatrix.dat";
    desk.notes_all(pack, &["iq4_nl for 15 tensors", "q8_0 for 1 tensor", "rows of 64"]);
    // No importance matrix describes the embedding.
    assert!(!desk.notes(pack).contains("lacks"));
    desk.fails("pack models/llama -o m.gguf --codec tcq4", &["GGUF has no trellis codecs"]);
    desk.fails("pack models/llama -o m.gguf --bits 4 --calibration none", &["at least 4.5 bits"]);

    desk.save("w.safetensors", [waves("w", &[4, 256])]);
    desk.notes_all("pack w.safetensors -o w.gguf", &["llama.cpp will not run them"]);
    assert_eq!(desk.json("inspect w.gguf")["tensors"][0]["codec"], "q8_0");
}

#[test]
fn a_second_unpack_with_hf_leaves_a_checkpoint() {
    let desk = with_checkpoint();
    desk.run("pack models/llama -o m.gguf --codec bf16");
    desk.run("unpack m.gguf -o twice/");
    let keys = desk.read("twice/gguf.metadata");
    desk.run("unpack m.gguf --hf -o twice/");
    desk.run("unpack m.gguf --hf -o once/");
    assert_eq!(desk.tree("twice"), desk.tree("once"));
    desk.fails("unpack m.gguf -o twice/", &["config.json", "another model"]);

    // Release 0.2 left the keys there.
    desk.write("twice/gguf.metadata", keys);
    desk.run("pack twice -o again.gguf --codec keep");
    desk.assert_same_tensors("m.gguf", "again.gguf");
}

#[test]
fn a_type_that_leaves_a_gap_is_damage() {
    let desk = Desk::new();
    desk.save("in", ["first", "later"].map(|name| waves(name, &[4, 256])));
    desk.run("pack in -o m.gguf");
    let intact = desk.read("m.gguf");
    for name in ["first", "later"] {
        let mut bytes = intact.clone();
        let start = bytes.windows(5).position(|text| text == name.as_bytes()).unwrap();
        // After the name, the rank and two dimensions. It becomes q4_0.
        bytes[start + 5 + 4 + 16] = 2;
        desk.write("changed.gguf", bytes);
        desk.fails("verify changed.gguf", &[name, "damaged"]);
    }
    desk.write("longer.gguf", [&intact[..], &[7; 100]].concat());
    desk.run("verify longer.gguf");
}

#[test]
fn an_older_importance_matrix_has_a_vector_for_each_expert() {
    let desk = Desk::new();
    let name = "blk.0.ffn_down_exps.weight";
    desk.save("in", [waves(name, &[2, 16, 256])]);
    let packed = |importance: &[f32]| {
        let head = [1, name.len() as u32].map(u32::to_le_bytes).concat();
        let counts = [1, importance.len() as u32].map(u32::to_le_bytes).concat();
        desk.write(
            "old.dat",
            [&head, name.as_bytes(), &counts, bytemuck::cast_slice(importance)].concat(),
        );
        desk.run("pack in -o m.gguf --codec q4_k --calibration old.dat");
        desk.read("m.gguf")
    };
    let all = Vec::from_iter((0..512).map(|at| (at % 7 * 2 + 1) as f32));
    let (first, second) = all.split_at(256);
    // The two experts end the file.
    let expert =
        |file: Vec<u8>, expert: usize| file.rchunks(16 * 144).nth(1 - expert).unwrap().to_vec();
    assert!(expert(packed(&all), 0) == expert(packed(first), 0));
    assert!(expert(packed(&all), 1) == expert(packed(second), 1));
    assert!(expert(packed(first), 1) != expert(packed(second), 1));
    // One that met no token gets those of the others.
    assert!(packed(&[first, &[0.0; 256]].concat()) == packed(first));
}
