//! Model folders, from packing to the folder that comes back.

use packmat_tensor::{DType, Store};
use serde_json::{Value, json};

use crate::{Desk, waves};

impl Desk {
    /// Fills `model/`. Each file of weights has a tensor `w`, and its own path as metadata.
    fn fill(&self, paths: &[&str]) {
        for (path, len) in paths.iter().zip(2..) {
            let mut bytes = path.as_bytes().to_vec();
            if path.ends_with(".safetensors") {
                let mut store = Store::default().with_entries([waves("w", &[len])]).unwrap();
                store.metadata_mut().insert("from".into(), (*path).into());
                bytes.clear();
                packmat_formats::safetensors::write(&store, &mut bytes, &()).unwrap();
            }
            self.write(&format!("model/{path}"), bytes);
        }
    }

    /// Exactly `paths` come back, byte for byte. Gives the notes of packing.
    #[track_caller]
    fn round_trip(&self, flags: &str, paths: &[&str]) -> String {
        let notes = self.notes(&format!("pack model -o m.sbs{flags}"));
        let _ = std::fs::remove_dir_all(self.path("back"));
        let said = self.run("unpack m.sbs -o back/");
        let mut paths = paths.to_vec();
        paths.sort_unstable();
        assert_eq!(self.tree("back"), paths);
        for path in paths {
            assert!(
                self.read(&format!("back/{path}")) == self.read(&format!("model/{path}")),
                "{path}"
            );
            assert!(said.contains(path), "{said}");
        }
        notes
    }
}

#[test]
fn each_kind_of_folder_comes_back_whole() {
    let folders: [(&[&str], &[&str]); 5] = [
        (
            &[
                "model.safetensors",
                "modules.json",
                "1_Pooling/config.json",
                "2_Dense/model.safetensors",
                "3_Dense/pytorch_model.bin",
            ],
            &["w", "2_Dense/w"],
        ),
        (
            &[
                "model_index.json",
                "text_encoder/model.safetensors",
                "unet/diffusion_pytorch_model.safetensors",
                "tokenizer/merges.txt",
            ],
            &["text_encoder/w", "unet/w"],
        ),
        (&["adapter_model.safetensors", "adapter_config.json", "training_args.bin"], &["w"]),
        (
            &[
                "model.safetensors",
                "normalizer.json",
                "modeling_x.py",
                "tokenizer.bin",
                "LICENSE",
                "a/b/größe.jinja",
            ],
            &["w"],
        ),
        (
            &["ae.safetensors", "big_1.0.safetensors", "ae/model.safetensors"],
            &["ae.safetensors/w", "big_1.0.safetensors/w", "ae/w"],
        ),
    ];
    for (paths, names) in folders {
        let desk = Desk::new();
        desk.fill(paths);
        assert_eq!(desk.round_trip("", paths), "");
        assert_eq!(desk.names("m.sbs"), names);
        let compared = desk.json("diff model m.sbs");
        assert!(compared["equal"] == true && compared["files_equal"] == true, "{compared}");
    }
}

#[test]
fn what_is_left_out_is_named() {
    let desk = Desk::new();
    let left_out = [
        ".gitattributes",
        "sub/.env",
        "pytorch_model.bin",
        "pytorch_model.bin.index.json",
        "tf_model.h5",
        "onnx/model_quantized.onnx",
        "original/consolidated.00.pth",
        "original/model.safetensors",
        "consolidated.safetensors",
        "model.fp16.safetensors",
        "model.safetensors.index.json",
        "model-00001-of-00001.safetensors",
        "huge.txt",
    ];
    desk.fill(&[&left_out[..], &["model.safetensors"]].concat());
    let huge = std::fs::File::create(desk.path("model/huge.txt")).unwrap();
    huge.set_len(packmat_formats::safetensors::MAX_SIDE_FILE_BYTES + 1).unwrap();
    desk.write("model/tokenizer.json", "version https://git-lfs.github.com/spec/v1\n");
    let notes = desk.round_trip("", &["model.safetensors", "tokenizer.json"]);
    assert!(left_out.iter().all(|path| notes.contains(path)), "{notes}");
    assert!(
        notes.lines().any(|line| line.contains("LFS") && line.contains("tokenizer.json")),
        "{notes}"
    );
    assert_eq!(
        desk.json("pack model --dry-run")["notes"].as_array().unwrap().len(),
        notes.lines().count()
    );
}

#[test]
fn training_checkpoints_are_left_out_but_a_large_pickle_that_the_model_needs_travels() {
    let desk = Desk::new();
    desk.fill(&["model.safetensors", "checkpoint-500/model.safetensors", "vae/pytorch_model.bin"]);
    let large = std::fs::File::create(desk.path("model/vae/pytorch_model.bin")).unwrap();
    large.set_len(packmat_formats::safetensors::MAX_SIDE_FILE_BYTES + 1).unwrap();
    let notes = desk.round_trip("", &["model.safetensors", "vae/pytorch_model.bin"]);
    assert!(notes.contains("training): checkpoint-500/"), "{notes}");
}

#[test]
fn a_variant_is_chosen_by_name_and_keeps_it() {
    let desk = Desk::new();
    let [plain, half, other] =
        ["unet/model.safetensors", "unet/model.fp16.safetensors", "vae/model.safetensors"];
    desk.fill(&[plain, half, other]);
    desk.round_trip("", &[plain, other]);
    assert!(desk.round_trip(" --variant fp16", &[half, other]).contains(plain));
    desk.fails("pack model -o m.sbs --variant bf16", &["variant \"bf16\""]);
    std::fs::remove_file(desk.path(&format!("model/{plain}"))).unwrap();
    desk.round_trip("", &[half, other]);
    desk.fill(&["unet/model.ema.safetensors"]);
    desk.fails("pack model -o m.sbs", &["ema", "fp16", "--variant"]);
}

#[test]
fn a_part_of_a_model_gets_a_note() {
    let desk = Desk::new();
    desk.fill(&[
        "a/model-00001-of-00002.safetensors",
        "b/model.safetensors",
        "b/config.json",
        "d/x.safetensors",
    ]);
    desk.fill(&["c/model.safetensors", "c/model.fp16.safetensors"]);
    desk.notes_all("pack model/a/model-00001-of-00002.safetensors -o m.sbs", &["one shard"]);
    desk.notes_all("pack model/b/model.safetensors -o m.sbs", &["config.json"]);
    desk.notes_all("pack model/c/model.fp16.safetensors -o m.sbs", &["such as model.safetensors"]);
    assert_eq!(desk.notes("pack model/d/x.safetensors -o m.sbs"), "");
    desk.fails("pack model/a -o m.sbs", &["index"]);
    desk.fill(&["a/projector.safetensors"]);
    desk.fails("pack model/a -o m.sbs", &["index"]);
}

#[test]
fn shards_are_written_on_request_and_joined_otherwise() {
    let desk = Desk::new();
    let sizes = [("a", 100), ("b", 100), ("c", 500), ("d", 50)];
    desk.save("model/unet/net.safetensors", sizes.map(|(name, len)| waves(name, &[len])));
    desk.run("unpack model -o cut/ --shard-size 1kB");
    let shard = |number| format!("net-0000{number}-of-00003.safetensors");
    let index: Value =
        serde_json::from_slice(&desk.read("cut/unet/net.safetensors.index.json")).unwrap();
    let weight_map = json!({ "a": shard(1), "b": shard(1), "c": shard(2), "d": shard(3) });
    assert_eq!(index, json!({ "metadata": { "total_size": 3000 }, "weight_map": weight_map }));
    assert_eq!(desk.names(&format!("cut/unet/{}", shard(1))), ["a", "b"]);

    desk.run("unpack cut -o joined/");
    assert!(desk.read("joined/unet/net.safetensors") == desk.read("model/unet/net.safetensors"));
    desk.fails("unpack model -o cut/", &["index.json would hide"]);
    desk.fails("unpack model -o joined/ --shard-size 1000", &["net.safetensors would hide"]);
    let usage = desk.command("unpack model -o one.safetensors --shard-size 1kB").output().unwrap();
    assert_eq!(usage.status.code(), Some(2));
}

#[test]
fn configs_follow_the_type_and_are_otherwise_untouched() {
    let desk = Desk::new();
    desk.fill(&["model.safetensors", "part/model.safetensors"]);
    let config = |dtype: &str| {
        format!(
            "{{\r\n \"z\": [1e-06, Infinity],\r\n \"torch_dtype\": \"{dtype}\",\r\n \"text_config\": {{\"dtype\": \"{dtype}\"}}\r\n}}"
        )
    };
    for path in ["config.json", "part/config.json", "other/config.json"] {
        desk.write(&format!("model/{path}"), config("float32"));
    }
    desk.run("unpack model -o back/ --dtype bf16");
    for (path, dtype) in [
        ("config.json", "bfloat16"),
        ("part/config.json", "bfloat16"),
        ("other/config.json", "float32"),
    ] {
        assert_eq!(String::from_utf8(desk.read(&format!("back/{path}"))).unwrap(), config(dtype));
    }
    assert_eq!(desk.open("back").get("part/w").unwrap().dtype(), DType::Bf16);
    assert_eq!(desk.json("inspect model")["config"]["z"], json!([1e-6, "Infinity"]));
}

#[cfg(unix)]
#[test]
fn links_are_followed_in_but_not_out() {
    use std::os::unix::fs::symlink;
    let desk = Desk::new();
    desk.fill(&["model.safetensors"]);
    desk.write("elsewhere/config.json", "{}");
    symlink("../elsewhere", desk.path("model/part")).unwrap();
    symlink("..", desk.path("model/loop")).unwrap();
    symlink("nowhere", desk.path("model/latest")).unwrap();
    let notes = desk.round_trip("", &["model.safetensors", "part/config.json"]);
    assert!(notes.contains("loop/") && notes.contains("latest"), "{notes}");

    desk.write("victim/config.json", "precious");
    std::fs::create_dir(desk.path("out")).unwrap();
    symlink("../victim", desk.path("out/part")).unwrap();
    desk.fails("unpack m.sbs -o out/", &["part is a link"]);
    assert_eq!(
        (desk.read("victim/config.json"), desk.tree("out")),
        (b"precious".to_vec(), vec!["part".into()])
    );
}

#[cfg(unix)]
#[test]
fn a_full_disk_leaves_the_old_folder_whole() {
    let desk = Desk::new();
    desk.fill(&["model.safetensors", "new/config.json"]);
    // Small enough to wait in a buffer, and the last to be written.
    desk.write("model/tokenizer.json", [b' '; 200_000]);
    let old = ["model.safetensors", "tokenizer.json"];
    old.iter().for_each(|name| desk.write(&format!("old/{name}"), "old"));
    for folder in ["old/", "fresh/"] {
        let output =
            desk.limited("trap '' XFSZ; ulimit -f 100", &format!("unpack model -o {folder}"));
        assert!(String::from_utf8_lossy(&output.stderr).contains("tokenizer.json"));
        assert_eq!(output.status.code(), Some(1));
    }
    assert_eq!(desk.tree("old"), old);
    assert!(old.iter().all(|name| desk.read(&format!("old/{name}")) == b"old"));
    assert!(!desk.path("old/new").exists() && !desk.path("fresh").exists());
}
