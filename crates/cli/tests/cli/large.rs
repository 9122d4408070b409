//! Real models, huge files and faults. `cargo xtask test-slow` runs these.

use std::os::unix::fs::FileExt;
use std::process::{Command, Stdio};
use std::time::Instant;

use packmat_tensor::Store;
use rand::{Rng, SeedableRng, rngs::SmallRng};

use crate::{Desk, entry, waves};

impl Desk {
    #[track_caller]
    fn within_256_mib(&self, arguments: &str) {
        let output = self.limited("ulimit -d 262144", arguments);
        assert!(
            output.status.success(),
            "{arguments}: {}",
            String::from_utf8_lossy(&output.stderr)
        );
    }

    /// A bf16 tensor of zeros that ends in 1.5, and then a small one, as a sparse file.
    fn save_zeros(&self, name: &str, rows: u64, cols: u64) {
        let end = 2 * rows * cols;
        let small =
            format!(r#""z":{{"dtype":"BF16","shape":[1,1],"data_offsets":[{end},{}]}}"#, end + 2);
        let header = format!(
            r#"{{"w":{{"dtype":"BF16","shape":[{rows},{cols}],"data_offsets":[0,{end}]}},{small}}}"#
        );
        let file = std::fs::File::create(self.path(name)).unwrap();
        file.write_all_at(&[&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat(), 0)
            .unwrap();
        file.write_all_at(&[0xC0, 0x3F, 0xC0, 0x3F], 8 + header.len() as u64 + end - 2).unwrap();
    }
}

#[test]
#[ignore = "needs PACKMAT_MODELS"]
fn real_models_reach_their_snr_and_come_back_whole() {
    let desk = Desk::new();
    std::os::unix::fs::symlink(
        std::env::var_os("PACKMAT_MODELS").expect("PACKMAT_MODELS"),
        desk.path("models"),
    )
    .unwrap();
    let smol = "models/HuggingFaceTB/SmolLM2-135M-Instruct";
    for (codec, least) in [("i8", 43.5), ("sfp", 31.3), ("nuq", 21.35), ("tcq4", 21.5)] {
        let report =
            desk.json(&format!("pack {smol} --dry-run --codec {codec} --calibration none"));
        let matrices = report["codecs"]
            .as_array()
            .unwrap()
            .iter()
            .find(|totals| totals["codec"] == codec)
            .unwrap();
        assert!(matrices["mean_snr_db"].as_f64().unwrap() >= least, "{matrices}");
    }
    desk.within_256_mib(&format!("pack {smol} -o m.sbs --bits 3 --calibration none"));
    desk.within_256_mib("unpack m.sbs -o back/");
    for (model, codec) in [
        (smol, "bf16"),
        ("models/openai-community/gpt2", "f32"),
        ("models/sentence-transformers/all-MiniLM-L6-v2", "f32"),
    ] {
        desk.within_256_mib(&format!("pack {model} -o m.sbs --codec {codec}"));
        desk.within_256_mib("unpack m.sbs -o back/");
        desk.assert_same_tensors(model, "back");
        assert!(desk.read("back/tokenizer.json") == desk.read(&format!("{model}/tokenizer.json")));
    }
}

#[test]
#[ignore = "needs PACKMAT_MODELS"]
fn only_gpt2_has_a_large_tensor_that_needs_a_wider_type() {
    let models =
        std::path::PathBuf::from(std::env::var_os("PACKMAT_MODELS").expect("PACKMAT_MODELS"));
    let desk = Desk::new();
    std::os::unix::fs::symlink(models, desk.path("models")).unwrap();
    desk.notes_all(
        "pack models/openai-community/gpt2 --dry-run",
        &["f16 for \"wte.weight\"", "hardly vary"],
    );
    for model in ["HuggingFaceTB/SmolLM2-135M-Instruct", "sentence-transformers/all-MiniLM-L6-v2"] {
        let report = desk.json(&format!("pack models/{model} --dry-run"));
        let tensors = report["tensors"].as_array().unwrap().iter();
        let widened = tensors.filter(|tensor| !tensor["widened_from"].is_null());
        let bytes: u64 = widened.map(|tensor| tensor["bytes"].as_u64().unwrap()).sum();
        assert!(bytes < report["tensor_bytes"].as_u64().unwrap() / 1000, "{model}: {bytes}");
    }
}

#[test]
fn a_diagonal_calibration_takes_memory_in_proportion_to_its_length() {
    const COLS: usize = 16_384;
    let desk = Desk::new();
    desk.save("in", [waves("w", &[4, COLS])]);
    let mean_squares = (0..COLS).map(|col| 1.0 + (col % 7) as f32);
    desk.save("stats", [entry("w", &[COLS], mean_squares.collect())]);
    desk.within_256_mib("pack in -o m.sbs --codec tcq2 --calibration stats");
}

#[test]
#[ignore = "writes 400 MB"]
fn the_statistics_of_256_experts_in_48_layers_stay_in_their_file() {
    const SHAPE: [usize; 2] = [256, 8192];
    let desk = Desk::new();
    let stack = |layer: usize| format!("blk.{layer}.ffn_up_exps.weight");
    desk.save("in", [waves(&stack(0), &[SHAPE[0], 1, SHAPE[1]])]);
    let sums = entry("", &SHAPE, vec![1.0f32; SHAPE[0] * SHAPE[1]]);
    let of_layer = |layer| {
        let counts = entry(&(stack(layer) + ".counts"), &[SHAPE[0]], vec![1.0f32; SHAPE[0]]);
        [sums.clone().renamed(stack(layer) + ".in_sum2"), counts]
    };
    let mut imatrix = Store::default().with_entries((0..48).flat_map(of_layer)).unwrap();
    imatrix.metadata_mut().insert("general.type".into(), "imatrix".into());
    let file = std::fs::File::create(desk.path("imatrix")).unwrap();
    packmat_formats::safetensors::write(&imatrix, file, &()).unwrap();
    desk.within_256_mib("pack in -o m.sbs --codec q4_0 --calibration imatrix");
}

#[test]
#[ignore = "writes 4 GB"]
fn a_tensor_of_more_than_2_to_the_32_values_and_a_blob_behind_it() {
    let desk = Desk::new();
    desk.save_zeros("huge", (1 << 16) + 1, 1 << 16);
    desk.within_256_mib("pack huge -o m.sbs --codec sfp");
    let store = desk.open("m.sbs");
    let mut last = [9.0; 2];
    store
        .get("w")
        .unwrap()
        .matrix()
        .unwrap()
        .row(1 << 16)
        .unwrap()
        .slice(65_534..65_536)
        .unwrap()
        .decode(Default::default(), &mut last)
        .unwrap();
    assert_eq!((last, store.get("z").unwrap().to_f32().unwrap()), ([0.0, 1.5], vec![1.5]));
}

#[test]
#[ignore = "writes 1 GB"]
fn unpack_and_average_work_in_pieces() {
    let desk = Desk::new();
    desk.save_zeros("large", 1 << 13, 1 << 14);
    desk.within_256_mib("average large large -o m.sbs --codec bf16");
    desk.within_256_mib("unpack m.sbs -o out --dtype f32");
    assert_eq!(desk.json("diff large out")["equal"], true);
    desk.save("many", (0..100_000).map(|i| waves(&format!("model.layers.{i}.weight"), &[4, 4])));
    desk.within_256_mib("pack many -o m.sbs");
    for command in [
        "inspect m.sbs --json",
        "diff many m.sbs --json",
        "unpack m.sbs -o out",
        "average many m.sbs -o mean.sbs --json",
    ] {
        desk.within_256_mib(command);
    }
    assert_eq!(desk.json("verify m.sbs")["tensor_count"], 100_000);
}

#[test]
#[ignore = "runs pack 120 times"]
fn a_kill_an_interrupt_or_a_full_disk_leaves_a_whole_file() {
    let desk = Desk::new();
    desk.save("in", (0..16).map(|i| waves(&format!("w{i}"), &[64, 512])));
    let arguments = "pack in -o m.sbs --codec nuq";
    let start = Instant::now();
    desk.run(arguments);
    let duration = start.elapsed();
    let new = desk.read("m.sbs");
    let mut rng = SmallRng::seed_from_u64(1);
    let mut stopped = 0;
    let files = || desk.0.path().read_dir().unwrap().count();

    desk.write("m.sbs", "old");
    // A limit on the size of files makes writes fail as a full disk does.
    assert_eq!(desk.limited("trap '' XFSZ; ulimit -f 100", arguments).status.code(), Some(1));
    assert_eq!((desk.read("m.sbs"), files()), (b"old".to_vec(), 2));
    for signal in [["INT"; 20].as_slice(), &["HUP"; 20], &["KILL"; 80]].concat() {
        desk.write("m.sbs", "old");
        let mut child =
            desk.command(arguments).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
        std::thread::sleep(duration.mul_f64(rng.random()));
        Command::new("sh")
            .args(["-c", &format!("kill -{signal} {}", child.id())])
            .status()
            .unwrap();
        child.wait().unwrap();
        let left = desk.read("m.sbs");
        assert!((left == b"old" || left == new) && (signal == "KILL" || files() == 2));
        stopped += usize::from(left == b"old");
    }
    assert!(stopped > 0);
}

#[test]
#[cfg(target_arch = "x86_64")]
#[ignore = "needs qemu-user"]
fn f16_works_where_the_system_has_switched_avx_off() {
    let desk = Desk::new();
    desk.save("in", [waves("w", &[64, 64])]);
    for (arguments, output) in
        [("pack in --codec f16 -o", "m.sbs"), ("unpack m.sbs --dtype f16 -o", "out")]
    {
        desk.run(&format!("{arguments} native"));
        let mut qemu = Command::new("qemu-x86_64");
        qemu.args(["-cpu", "Haswell,-xsave", env!("CARGO_BIN_EXE_packmat")])
            .args(arguments.split(' '))
            .arg(output);
        assert!(qemu.current_dir(&desk.0).output().expect("qemu-x86_64").status.success());
        assert!(desk.read(output) == desk.read("native"));
    }
}
