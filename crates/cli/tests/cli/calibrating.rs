//! Models that calibrate themselves, and mixes that fit a size.

use std::path::{Path, PathBuf};

use packmat_formats::gguf::{Metadata, Value};
use packmat_llm::{CacheType, Model, Precision, evaluate, write_samples};
use packmat_tensor::Entry;

use crate::{Desk, waves};

/// A desk with the tiny model of that architecture in `model/`, and as llama.cpp has it in `model.gguf`.
fn desk_with(architecture: &str) -> Desk {
    let desk = Desk::new();
    let folder = crates().join("formats/tests/data/gguf/models").join(architecture);
    for name in ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"] {
        desk.write(&format!("model/{name}"), std::fs::read(folder.join(name)).unwrap());
    }
    desk.write("model.gguf", std::fs::read(folder.join("model.gguf")).unwrap());
    desk
}

fn crates() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..")
}

impl Desk {
    /// On samples that packing does not write: each ends as another one starts.
    fn divergence(&self, original: &str, packed: &str) -> f64 {
        let open = |name: &str| Model::open(self.path(name), Precision::Exact).unwrap();
        let original = open(original);
        let samples = write_samples(&original, None, 12).unwrap().concat();
        let len = samples.len() / 12;
        let texts = Vec::from_iter(samples[len / 2..].chunks(len).map(<[u32]>::to_vec));
        evaluate(&open(packed), CacheType::F32, Some(&original), &texts).unwrap().kl.unwrap()
    }

    /// Packs `source` with a calibration and without, and checks that the first is better and tells how good it is.
    #[track_caller]
    fn assert_calibration_helps(&self, source: &str, output: &str, options: &str) {
        let report = self.json(&format!("pack {source} -o own-{output} {options}"));
        let plain =
            self.json(&format!("pack {source} -o plain-{output} {options} --calibration none"));
        let [with, without] =
            ["own", "plain"].map(|kind| self.divergence(source, &format!("{kind}-{output}")));
        assert!(with < 0.9 * without, "{options}: {with} against {without}");
        let reported = report["divergence"]["kl"].as_f64().unwrap();
        assert!((0.5..2.0).contains(&(reported / with)), "{options}: {reported} against {with}");
        assert!(
            plain["divergence"].is_null() && !report["notes"].to_string().contains("calibration"),
            "{report}"
        );
    }

    fn size_of(&self, name: &str) -> u64 {
        self.path(name).metadata().unwrap().len()
    }

    fn file_type(&self, name: &str) -> Option<Value> {
        Metadata::of(&self.open(name)).unwrap().unwrap().get("general.file_type")
    }
}

#[test]
fn a_dense_model_calibrates_itself_and_leaves_only_its_file() {
    let desk = desk_with("llama");
    desk.assert_calibration_helps("model", "a.sbs", "--codec tcq3");
    desk.assert_calibration_helps("model", "a.gguf", "--codec q4_0");
    let files = desk.tree(".");
    assert_eq!(files.iter().filter(|name| !name.starts_with("model")).count(), 4, "{files:?}");
}

#[test]
fn a_mean_of_models_calibrates_itself() {
    let desk = desk_with("llama");
    let own = desk.json("average model model -o own.sbs --codec tcq3");
    let plain = desk.json("average model model -o plain.sbs --codec tcq3 --calibration none");
    assert!(own["divergence"].is_object() && plain["divergence"].is_null());
    assert!(desk.divergence("model", "own.sbs") < 0.9 * desk.divergence("model", "plain.sbs"));
}

#[test]
fn a_mean_takes_statistics_that_lie_in_a_models_folder() {
    let desk = Desk::new();
    for folder in ["a", "b"] {
        desk.save(&format!("{folder}/model.safetensors"), [waves("w", &[64, 256])]);
    }
    desk.save("a/stats.safetensors", [crate::entry("w", &[256], [1.0, 100.0].repeat(128))]);
    desk.run("average a b -o mean.sbs --codec tcq4 --calibration a/stats.safetensors");
    desk.run("pack b -o one.sbs --codec tcq4 --calibration a/stats.safetensors");
    assert!(desk.floats("mean.sbs") == desk.floats("one.sbs"));
}

#[test]
fn a_gguf_file_calibrates_itself() {
    desk_with("qwen3").assert_calibration_helps("model.gguf", "a.sbs", "--codec tcq2");
}

#[test]
fn experts_are_calibrated_apart_and_in_stacks() {
    desk_with("mixtral").assert_calibration_helps("model", "a.sbs", "--codec nuq");
    desk_with("granitemoe").assert_calibration_helps("model", "a.gguf", "--codec q4_0");
}

#[test]
fn a_model_of_gemma_cpp_calibrates_itself_without_a_tokenizer() {
    let desk = Desk::new();
    desk.write(
        "model.sbs",
        std::fs::read(crates().join("llm/tests/data/tiny_gemma2_bf16.sbs")).unwrap(),
    );
    desk.assert_calibration_helps("model.sbs", "a.sbs", "--gemma --codec nuq");
    desk.write("text.txt", "Some words.");
    desk.fails(
        "pack model.sbs -o b.sbs --codec tcq4 --calibration-text text.txt",
        &["no tokenizer.json"],
    );
}

#[test]
fn a_text_adds_to_the_samples_and_the_threads_change_nothing() {
    let desk = desk_with("qwen2");
    desk.write("text.txt", "The quick brown fox jumps over the lazy dog.\n".repeat(40));
    let printed =
        desk.run("pack model -o one.sbs --codec tcq4 --calibration-text text.txt --threads 1");
    assert!(printed.lines().last().unwrap().contains("top-1 agreement"), "{printed}");
    desk.run("pack model -o three.sbs --codec tcq4 --calibration-text text.txt --threads 3");
    desk.run("pack model -o without.sbs --codec tcq4");
    assert!(
        desk.read("one.sbs") == desk.read("three.sbs")
            && desk.read("one.sbs") != desk.read("without.sbs")
    );

    desk.fails("pack model -o a.sbs --codec tcq4 --calibration-text missing.txt", &["missing.txt"]);
    desk.fails("pack model -o a.sbs --calibration-text text.txt", &["below 8 bits"]);
    desk.fails(
        "pack model -o text.txt --codec tcq4 --calibration-text text.txt",
        &["one of the inputs"],
    );
}

#[test]
fn a_second_copy_of_a_tied_table_stays_equal_and_other_tensors_follow_their_rules() {
    let desk = desk_with("gemma3");
    let model = desk.open("model/model.safetensors");
    let copy = model.get("model.embed_tokens.weight").unwrap().clone().renamed("lm_head.weight");
    let damaged = crate::entry("extra", &[16, 64], [1.0, -1.0, f32::NAN, 2.0].repeat(256));
    let tensors = model.entries().iter().cloned().chain([copy, damaged, waves("other", &[16, 64])]);
    desk.save("twins/model.safetensors", Vec::<Entry>::from_iter(tensors));
    desk.write("twins/config.json", desk.read("model/config.json"));

    assert!(
        desk.json("pack twins -o a.sbs --codec tcq4 --tensor extra=keep")["divergence"].is_object()
    );
    let packed = desk.open("a.sbs");
    let [embedding, output] =
        ["model.embed_tokens.weight", "lm_head.weight"].map(|name| packed.get(name).unwrap());
    assert!(embedding.same_values(output).unwrap());
    // Running the model tells nothing about that tensor.
    assert!(
        desk.json("pack twins -o a.sbs --codec keep --tensor other=tcq4")["divergence"].is_null()
    );
}

#[test]
fn a_model_that_cannot_be_run_gets_advice() {
    let desk = Desk::new();
    desk.save("model/model.safetensors", [waves("up.weight", &[64, 256])]);
    desk.write("model/config.json", r#"{"model_type": "gpt_neox"}"#);
    let advice =
        ["cannot run this model", "gpt_neox", "packmat.torch.calibrate", "importance matrix"];
    desk.notes_all("pack model -o a.gguf --codec q4_k", &advice);
    assert!(!desk.notes("pack model -o a.sbs").contains("cannot run"));
    desk.fails("pack model -o a.gguf --codec q4_k_m", &["q4_k_m", "language models"]);
}

#[test]
fn a_mix_fills_its_size_and_no_more() {
    let desk = desk_with("llama");
    for (output, small, large) in [("a.gguf", "q4_0", "q8_0"), ("a.sbs", "tcq2", "i8")] {
        let tensor_bytes = |options: &str| {
            let report = desk.json(&format!("pack model -o {output} {options}"));
            report["tensor_bytes"].as_u64().unwrap()
        };
        let [most, least] = [large, small]
            .map(|codec| tensor_bytes(&format!("--codec {codec} --calibration none")));
        let refusal = desk.command(&format!("pack model -o {output} --size 1kB")).output().unwrap();
        let refusal = String::from_utf8(refusal.stderr).unwrap();
        let needed: u64 =
            refusal.split("at least ").nth(1).unwrap().split(' ').next().unwrap().parse().unwrap();
        let spare = (most - least) / 2;
        let smallest = tensor_bytes(&format!("--size {needed} --calibration none"));
        assert!(desk.size_of(output) <= needed && smallest <= least);
        for calibration in ["", " --calibration none"] {
            let used = tensor_bytes(&format!("--size {}{calibration}", needed + spare)) - smallest;
            assert!(
                desk.size_of(output) <= needed + spare && (spare * 9 / 10..=spare).contains(&used),
                "{used} of {spare}"
            );
        }
    }
}

#[test]
fn a_recipe_is_no_larger_than_llama_cpps_and_has_its_label() {
    let desk = desk_with("llama");
    let theirs = desk.json("pack model -o theirs.gguf --codec Q5_K_M --calibration none");
    // With rows of 64, llama.cpp falls back from q5_k to q5_1 and from q6_k to q8_0.
    let types = ["blk.0.attn_v.weight", "blk.1.attn_v.weight", "output.weight"]
        .map(|name| desk.open("theirs.gguf").get(name).unwrap().dtype().to_string());
    assert_eq!(types, ["q5_1", "q8_0", "q8_0"]);
    let ours = desk.json("pack model -o ours.gguf --codec q5_k_m");
    assert!(ours["file_bytes"].as_u64() <= theirs["file_bytes"].as_u64());
    assert!(desk.divergence("model", "ours.gguf") < desk.divergence("model", "theirs.gguf"));
    assert_eq!(
        ["ours.gguf", "theirs.gguf"].map(|name| desk.file_type(name)),
        [17, 17].map(|label| Some(Value::U32(label)))
    );

    desk.run("pack model -o bits.gguf --bits 8.6 --calibration none");
    assert_eq!(desk.file_type("bits.gguf"), Some(Value::U32(7)));
    let refusal = desk.command("pack model -o a.sbs --codec q4_k_m").output().unwrap();
    assert!(
        refusal.status.code() == Some(2)
            && String::from_utf8_lossy(&refusal.stderr).contains(".gguf")
    );
}
