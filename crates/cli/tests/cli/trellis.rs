//! The trellis codecs, and mixing their widths.

use packmat_tensor::{Entry, Target, Trellis};
use rand::{Rng, SeedableRng, rngs::SmallRng};
use serde_json::json;

use crate::{Desk, entry};

fn noise(name: &str, shape: &[usize]) -> Entry {
    let mut rng = SmallRng::seed_from_u64(shape[0] as u64);
    let values = (0..shape.iter().product()).map(|_: usize| rng.random_range(-1f32..1.0));
    entry(name, shape, values.collect())
}

/// The mean of `x·xᵀ` for inputs that resemble their neighbours.
fn moments(name: &str, cols: usize) -> Entry {
    let term = |index: usize| 0.9f32.powi((index / cols).abs_diff(index % cols) as i32);
    entry(name, &[cols, cols], (0..cols * cols).map(term).collect())
}

fn sensitivity(matrix: &str, value: f32) -> Entry {
    entry(&format!("{matrix}.sensitivity"), &[], vec![value])
}

impl Desk {
    fn types(&self, model: &str) -> String {
        let types = self
            .open(model)
            .entries()
            .iter()
            .map(|entry| entry.dtype().to_string())
            .collect::<Vec<_>>();
        types.join(" ")
    }

    fn bits_per_weight(&self, model: &str, names: &[&str]) -> f64 {
        let store = self.open(model);
        let entries = || names.iter().map(|name| store.get(name).unwrap());
        let bytes: usize = entries().map(Entry::stored_bytes).sum();
        8.0 * bytes as f64 / entries().map(|entry| entry.shape().count()).sum::<usize>() as f64
    }
}

#[test]
fn every_command_takes_them() {
    let desk = Desk::new();
    desk.save("in", [noise("w", &[2, 70, 250]), noise("bias", &[140])]);
    let x = noise("x", &[250]).to_f32().unwrap();
    let header = "{'descr': '<f4', 'fortran_order': False, 'shape': (250,)}";
    desk.save_npy("x.npy", header, bytemuck::cast_slice(&x));
    for (codec, least) in Trellis::ALL.iter().zip([10.0, 15.5, 21.3, 27.0]) {
        let packed = desk.json(&format!("pack in -o m.sbs --codec {codec}"));
        let distortion = &packed["tensors"][0]["distortion"];
        assert!(distortion["snr_db"].as_f64().unwrap() > least, "{packed}");
        let measured = &desk.json("diff in m.sbs")["tensors"][0]["distortion"]["snr_db"];
        assert!((measured.as_f64().unwrap() - distortion["snr_db"].as_f64().unwrap()).abs() < 1e-3);
        assert_eq!(desk.types("m.sbs"), format!("{codec} f32"));
        assert_eq!(desk.json("verify m.sbs --no-map")["checksums"], true);

        desk.run("unpack m.sbs -o back");
        let weights = desk.floats("back");
        assert_eq!(weights, desk.floats("m.sbs"));
        desk.run("apply m.sbs w --input x.npy -o y.npy");
        assert_eq!(desk.floats("y.npy").len(), 140);
        for (y, row) in desk.floats("y.npy").into_iter().zip(weights.chunks(250)) {
            let exact: f64 = row.iter().zip(&x).map(|(&w, &x)| f64::from(w) * f64::from(x)).sum();
            assert!((f64::from(y) - exact).abs() < 2e-5, "{codec}: {y}, not {exact}");
        }
    }
    let listed = &desk.json("inspect m.sbs")["tensors"][0];
    assert_eq!([&listed["layout"], &listed["kept_columns"]], [&json!("trellis_coded"), &json!(0)]);
    assert!(desk.json("bench m.sbs --batch 2")["weights_per_second"].as_f64().unwrap() > 0.0);
    desk.run("average m.sbs m.sbs -o mean.sbs --codec f32");
    assert_eq!(desk.floats("mean.sbs"), desk.floats("m.sbs"));
    for arguments in ["", " --codec tcq5", " --codec keep"] {
        assert_eq!(desk.notes(&format!("pack m.sbs -o copy.sbs{arguments}")), "");
        assert!(desk.read("copy.sbs") == desk.read("m.sbs"));
    }

    let mut damaged = desk.read("m.sbs");
    damaged[1000] ^= 1;
    desk.write("m.sbs", damaged);
    desk.fails("verify m.sbs", &["\"w\"", "damaged"]);
}

#[test]
fn calibrated_files_are_the_same_on_every_target_and_thread_count() {
    let desk = Desk::new();
    desk.save("in", [noise("w", &[200, 320])]);
    desk.save("stats", [moments("w", 320)]);
    for codec in ["tcq3", "nuq"] {
        let pack = format!("pack in --codec {codec} --calibration stats");
        assert_eq!(desk.notes(&format!("{pack} -o first.sbs --threads 1")), "");
        for target in Target::supported() {
            let mut again = desk.command(&format!("{pack} -o again.sbs --threads 3"));
            assert!(again.env("PACKMAT_TARGET", target.name()).output().unwrap().status.success());
            assert!(desk.read("again.sbs") == desk.read("first.sbs"), "{codec} on {target}");
        }
        desk.run(&format!("pack in --codec {codec} -o plain.sbs"));
        assert!(desk.read("plain.sbs") != desk.read("first.sbs"));
    }
}

#[test]
fn the_default_rules_choose_other_codecs_and_say_so() {
    let desk = Desk::new();
    desk.save(
        "in",
        [
            noise("embed_tokens.weight", &[32, 64]),
            noise("just_fits", &[16, 59]),
            noise("narrow", &[16, 58]),
            noise("short", &[14, 64]),
            noise("long", &[16, 65_537]),
            noise("empty", &[0, 64]),
        ],
    );
    desk.notes_all("pack in -o m.sbs --codec tcq2", &["3 tensors", "\"narrow\"", "--calibration"]);
    assert_eq!(desk.types("m.sbs"), "tcq3 tcq2 nuq nuq nuq tcq2");
    desk.run("pack in -o m.sbs --codec tcq5 --tensor narrow=tcq3");
    assert_eq!(desk.types("m.sbs"), "tcq5 tcq5 tcq3 i8 i8 tcq5");
    desk.run("unpack m.sbs -o back");
    desk.fails("pack in --dry-run --tensor long=tcq3", &["\"long\"", "65537", "65536"]);
    desk.fails(
        "pack in --dry-run --tensor short=tcq3 --prune short=0.5",
        &["block-sparse", "tcq3"],
    );
}

#[test]
fn bits_go_to_the_most_sensitive_matrices() {
    let desk = Desk::new();
    let names = ["a", "b", "c"];
    let mut entries = names.map(|name| noise(name, &[128, 256])).to_vec();
    entries.extend([noise("embed_tokens.weight", &[64, 256]), noise("norm", &[256])]);
    desk.save("in", entries);
    let all_moments =
        || ["a", "b", "c", "embed_tokens.weight"].map(|name| moments(name, 256)).into_iter();
    let measured = [sensitivity("a", 1.0), sensitivity("b", 256.0), sensitivity("c", 8.0)];
    desk.save("stats", all_moments().chain(measured));
    desk.save("moments", all_moments());

    for (bits, expected) in [
        (2.3, "tcq2 tcq2 tcq2"),
        (2.9, "tcq2 tcq4 tcq2"),
        (3.6, "tcq2 tcq5 tcq3"),
        (4.3, "tcq3 tcq5 tcq4"),
        (9.0, "tcq5 tcq5 tcq5"),
    ] {
        assert_eq!(desk.notes(&format!("pack in -o m.sbs --bits {bits} --calibration stats")), "");
        assert!(desk.types("m.sbs").starts_with(expected), "{bits}: {}", desk.types("m.sbs"));
        assert!(desk.bits_per_weight("m.sbs", &names) <= bits);
    }
    desk.notes_all(
        "pack in -o m.sbs --bits 3.6 --calibration moments",
        &["no sensitivity", "3 tensors"],
    );
    assert!((3.5..=3.6).contains(&desk.bits_per_weight("m.sbs", &names)));
    desk.fails("pack in --dry-run --bits 2.1", &["at least 2.19 bits"]);
}

#[test]
fn bits_are_not_spent_where_they_do_little() {
    let desk = Desk::new();
    let matrices = ["a", "b", "c"].map(|name| noise(name, &[128, 256]));
    desk.save("in", matrices.clone());
    desk.save("misfit", matrices.into_iter().chain([noise("narrow", &[256, 100])]));
    desk.run("pack misfit -o m.sbs --bits 4.5");
    assert_eq!(desk.types("m.sbs"), "tcq4 tcq4 tcq4 nuq");
    desk.run("pack misfit -o m.sbs --bits 6");
    assert_eq!(desk.types("m.sbs"), "tcq5 tcq5 tcq5 i8");

    desk.run("pack in -o m.sbs --codec tcq3");
    desk.run("pack m.sbs -o again.sbs --bits 5");
    assert!(desk.read("again.sbs") == desk.read("m.sbs"));

    let all_moments = ["a", "b", "c"].map(|name| moments(name, 256));
    desk.save("stats", all_moments.into_iter().chain([sensitivity("a", 0.0)]));
    desk.run("pack in -o m.sbs --bits 3.6 --calibration stats");
    assert_eq!(desk.types("m.sbs"), "tcq2 tcq4 tcq4");
    desk.fails("pack in --dry-run --bits 3.6 --tensor *=tcq2", &["no weight matrix"]);
}

#[test]
fn bad_weights_and_statistics_are_named() {
    let desk = Desk::new();
    desk.save("in", [noise("w", &[16, 64])]);
    for (statistics, cause) in [
        (vec![moments("w", 63)], "63"),
        (vec![entry("w", &[64], vec![-1f32; 64])], "statistics"),
        (vec![moments("w", 64), sensitivity("w", f32::NAN)], "no sensitivity"),
    ] {
        desk.save("stats", statistics);
        desk.fails("pack in --dry-run --bits 5 --calibration stats", &["stats", cause]);
    }
    desk.save("nan", [entry("w", &[16, 64], [vec![0.0; 1000], vec![f32::NAN; 24]].concat())]);
    desk.fails("pack nan --dry-run --codec tcq4", &["\"w\"", "1000", "NaN"]);
}

#[test]
fn gemma_cpp_cannot_have_them() {
    let desk = Desk::new();
    let model = concat!(env!("CARGO_MANIFEST_DIR"), "/../llm/tests/data/tiny_gemma3_bf16.sbs");
    desk.write("gemma.sbs", std::fs::read(model).unwrap());
    for (choice, refused) in
        [("--codec tcq4", "trellis"), ("--bits 4", "trellis"), ("--tensor gating*=tcq4", "tcq4")]
    {
        desk.fails(&format!("pack gemma.sbs --dry-run --gemma {choice}"), &["gemma.cpp", refused]);
    }

    desk.notes_all("pack gemma.sbs -o m.sbs --codec tcq4", &["Hugging Face's names"]);
    let query = "model.layers.0.self_attn.q_proj.weight";
    assert_eq!(desk.open("m.sbs").get(query).unwrap().dtype().to_string(), "tcq4");

    // Keys and values are interleaved by head, so they have to be decoded to be told apart.
    desk.run("pack gemma.sbs -o m.sbs --codec keep --tensor qkv2_w*=tcq5");
    desk.run("unpack m.sbs --hf -o rounded/");
    desk.run("unpack gemma.sbs --hf -o original/");
    let snr = desk.json("diff original rounded")["mean_snr_db"].as_f64().unwrap();
    assert!((25.0..30.0).contains(&snr), "{snr}");
}

#[test]
fn tables_of_positions_get_8_bits() {
    let desk = Desk::new();
    let names = ["pose.wte.weight", "wpe.weight", "embed_positions.weight", "pos_ff.weight"];
    desk.save("in", names.map(|name| noise(name, &[16, 64])));
    desk.run("pack in -o m.sbs --codec tcq3");
    let packed = desk.open("m.sbs");
    let types = names.map(|name| packed.get(name).unwrap().dtype().to_string());
    assert_eq!(types, ["tcq4", "i8", "i8", "tcq3"]);
}

#[test]
fn an_embeddings_quiet_columns_are_kept_with_statistics_and_without() {
    let desk = Desk::new();
    let mut values = noise("", &[256, 64]).to_f32().unwrap();
    values.iter_mut().skip(7).step_by(64).for_each(|value| *value = 1.0 + *value / 300.0);
    desk.save("in", [entry("wte.weight", &[256, 64], values.clone())]);
    let mean_squares = (0..64).map(|col| if col == 7 { 1e4f32 } else { 1.0 });
    desk.save("stats", [entry("wte.weight", &[64], mean_squares.collect())]);

    for flags in ["", " --calibration stats"] {
        desk.run(&format!("pack in -o m.sbs --codec tcq4{flags}"));
        let mut quiet = desk.floats("m.sbs").into_iter().zip(&values).skip(7).step_by(64);
        assert!(quiet.all(|(got, original)| (got - original).abs() < 1e-3), "{flags}");
    }
}
