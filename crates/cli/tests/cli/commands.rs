use packmat_blobstore::{BlobWriter, Key};
use packmat_tensor::{Codec, DType, Target};
use serde_json::json;

use crate::{Desk, entry, waves};

#[test]
fn a_model_folder_is_packed_checked_multiplied_and_restored() {
    let desk = Desk::new();
    desk.save("model/model.safetensors", [waves("w", &[130, 576]), waves("bias", &[130])]);
    desk.write("model/config.json", "\u{FEFF}{\r\n\"name\": \"é\"}");
    let x = waves("x", &[3, 576]).to_f32().unwrap();
    desk.save_npy(
        "x.npy",
        "{'descr': '<f4', 'fortran_order': False, 'shape': (3, 576)}",
        bytemuck::cast_slice(&x),
    );
    for (codec, least) in [("i8", 45.0), ("sfp", 30.0), ("nuq", 22.0), ("bf16", 50.0)] {
        let report = desk.json(&format!("pack model -o m.sbs --codec {codec}"));
        assert!(
            report["mean_snr_db"].as_f64().unwrap() > least
                && report["file_bytes"] == desk.read("m.sbs").len(),
            "{report}"
        );
        assert_eq!(
            desk.json("diff model m.sbs")["tensors"][0]["distortion"],
            report["tensors"][0]["distortion"]
        );
        assert_eq!(desk.json("verify m.sbs --no-map")["checksums"], true);
        for target in Target::supported() {
            let mut again =
                desk.command(&format!("pack model -o again.sbs --codec {codec} --threads 3"));
            assert!(again.env("PACKMAT_TARGET", target.name()).output().unwrap().status.success());
            assert!(desk.read("again.sbs") == desk.read("m.sbs"), "{codec} on {target}");
        }
        desk.run("apply m.sbs w --input x.npy -o y.npy --relu");
        let weights = desk.floats("m.sbs");
        for (i, y) in desk.floats("y.npy").into_iter().enumerate() {
            let exact: f64 = weights[i % 130 * 576..]
                .iter()
                .zip(&x[i / 130 * 576..][..576])
                .map(|(&w, &x)| f64::from(w) * f64::from(x))
                .sum();
            assert!((f64::from(y) - exact.max(0.0)).abs() < 2e-3);
        }
    }
    assert_eq!(desk.json("inspect m.sbs")["config"], json!({ "name": "é" }));
    assert!(
        desk.json("bench m.sbs --batch 2 --precision fast")["weights_per_second"].as_f64().unwrap()
            > 0.0
    );
    desk.run("unpack m.sbs -o back/");
    assert_eq!(
        (desk.read("back/config.json"), desk.open("back").get("w").unwrap().dtype()),
        (desk.read("model/config.json"), DType::F32)
    );
    desk.run("pack model -o never.sbs --dry-run");
    assert!(!desk.path("never.sbs").exists());
}

#[test]
fn precisions_are_chosen_by_name() {
    let desk = Desk::new();
    desk.save("w.safetensors", [waves("w", &[64, 1024])]);
    desk.run("pack w.safetensors -o m.sbs");
    let x: Vec<f32> = (0..1024).map(|i| ((i * i) as f32).sin()).collect();
    desk.save_npy(
        "x.npy",
        "{'descr': '<f4', 'fortran_order': False, 'shape': (1024,)}",
        bytemuck::cast_slice(&x),
    );
    let results = |flags: &str| {
        desk.run(&format!("apply m.sbs w --input x.npy -o y.npy {flags}"));
        desk.floats("y.npy")
    };
    let exact = results("--precision exact");
    let norm = |values: &mut dyn Iterator<Item = f32>| values.map(|x| x * x).sum::<f32>().sqrt();
    let error = |flags| {
        norm(&mut results(flags).iter().zip(&exact).map(|(a, b)| a - b))
            / norm(&mut exact.iter().copied())
    };
    assert_eq!(results("--threads 1"), exact);
    let fast = error("--precision fast");
    assert!(0.0 < fast && fast < 1e-3);
    assert!(fast < error("--precision int8") && error("--precision int8") < 2e-2);

    let report = desk.json("bench m.sbs --precision int8");
    assert_eq!(report["precision"], "int8");
    let output = desk.command("bench m.sbs --precision int4").output().unwrap();
    assert_eq!(output.status.code(), Some(2));
    assert!(String::from_utf8_lossy(&output.stderr).contains("exact, fast and int8"));
}

#[test]
fn targets_and_exit_statuses() {
    let desk = Desk::new();
    let with_target =
        |name: &str| desk.command("targets --json").env("PACKMAT_TARGET", name).output().unwrap();
    assert!(
        String::from_utf8_lossy(&with_target("scalar").stdout).contains("\"selected\": \"scalar\"")
    );
    assert_eq!(with_target("mmx").status.code(), Some(1));
    for usage in [
        "pack",
        "pack a -o b --codec i7",
        "average a b -o c --weights 1,-1",
        "average a b -o c --weights 1",
    ] {
        assert_eq!(desk.command(usage).output().unwrap().status.code(), Some(2), "{usage}");
    }
    desk.fails("inspect absent.sbs", &["absent.sbs"]);
    assert!(desk.run("completions bash").contains("--calibration"));

    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let closed = desk.command("targets").stdout(writer).output().unwrap();
    assert!(closed.status.success() && closed.stderr.is_empty());
}

#[test]
fn lyra_layers_and_pruned_matrices() {
    let desk = Desk::new();
    for (name, values) in [
        ("bias", &[1f32, -9.0][..]),
        ("mask", &[1.0, 0.0, 1.0, 1.0]),
        ("weights", &[0.5, f32::NAN, 2.0, 1.0]),
    ] {
        for prefix in ["", "gru_"] {
            desk.write(&format!("layers/{prefix}{name}.raw"), bytemuck::cast_slice(values));
        }
    }
    desk.save_npy("x.npy", "{'descr': '|u1', 'fortran_order': False, 'shape': (2,)}", &[2, 3]);
    desk.run("pack layers -o l.sbs --codec fixed16:4");
    desk.run("apply l.sbs gru --input x.npy -o y.npy");
    assert_eq!(desk.floats("y.npy"), [2.0, -2.0]);
    desk.run("average layers l.sbs -o mean.sbs");
    desk.run("apply mean.sbs gru --input x.npy -o y.npy");
    assert_eq!(desk.floats("y.npy"), [2.0, -2.0]);
    let listed = &desk.json("inspect l.sbs")["tensors"][0];
    assert_eq!(
        json!(["name", "codec", "block", "density"].map(|key| &listed[key])),
        json!(["layer", "fixed16:4", "1x1", 0.75])
    );
    desk.run("unpack l.sbs -o dense.safetensors");
    assert_eq!(desk.json("diff layers dense.safetensors")["equal"], true);
    desk.fails("pack layers -o l.sbs --codec i8", &["f32, bf16 or fixed16"]);

    desk.run("pack dense.safetensors -o p.sbs --prune gru=1");
    assert!(desk.run("inspect p.sbs").contains("4x4 blocks, density 1.0000"));
}

#[test]
fn models_are_averaged_across_formats() {
    let desk = Desk::new();
    let model = |value: f32, step: i64| {
        [
            entry("w", &[1, 2], vec![value, 1.0]),
            entry("d", &[], vec![f64::from(value) + 1e-12]),
            entry("step", &[], vec![step]),
        ]
    };
    desk.save("a", model(1.0, 7));
    desk.save("b", model(5.0, 7));
    desk.run("unpack b -o b.fcv1");
    desk.run("average a b.fcv1 --weights 3,1 -o mean.sbs");
    let mean = desk.open("mean.sbs");
    assert_eq!(
        (
            mean.get("w").unwrap().values::<f32>().unwrap(),
            mean.get("step").unwrap().values::<i64>().unwrap()
        ),
        (&[2.0, 1.0][..], &[7][..])
    );
    assert!((mean.get("d").unwrap().values::<f64>().unwrap()[0] - 2.0 - 1e-12).abs() < 1e-15);

    desk.save("c", model(1.0, 8));
    desk.fails("average a c -o mean.sbs", &["\"step\"", "differs"]);
    desk.save("c", model(1.0, 7).into_iter().skip(1));
    desk.fails("average a c -o mean.sbs", &["\"w\"", "no such tensor"]);
    desk.save("c", model(1.0, 7).into_iter().skip(1).chain([waves("w", &[2, 1])]));
    desk.fails("average a c -o mean.sbs", &["\"w\"", "[2, 1]"]);
}

#[test]
fn a_gemma_model_goes_to_hugging_face_and_back() {
    let desk = Desk::new();
    desk.write(
        "old.sbs",
        include_bytes!("../../../formats/tests/data/gemma/models/tiny_gemma2_bf16.sbs"),
    );
    desk.write("tokenizer.model", "\n\x01a");
    desk.run("pack old.sbs --gemma --tokenizer tokenizer.model -o new.sbs");
    desk.run("unpack new.sbs --hf -o checkpoint/");
    desk.run("pack checkpoint --gemma --codec bf16 -o again.sbs");
    desk.assert_same_tensors("new.sbs", "again.sbs");
    assert_eq!(*desk.open("again.sbs").blob("tokenizer").unwrap().unwrap(), *b"\n\x01a");
    assert_eq!(
        desk.json("inspect again.sbs")["gemma_config"]["attention_window_sizes"],
        json!([6, 64])
    );
}

#[test]
fn unpack_writes_the_type_and_the_format_that_were_asked_for() {
    let desk = Desk::new();
    desk.save("model", [waves("w", &[2, 3])]);
    desk.run("pack model -o m.sbs --codec bf16");
    for (option, dtype) in [("", DType::F32), (" --dtype bf16", DType::Bf16)] {
        desk.run(&format!("unpack m.sbs -o back.safetensors{option}"));
        assert_eq!(desk.open("back.safetensors").entries()[0].dtype(), dtype);
    }
    assert_eq!(desk.command("unpack m.sbs -o m.gguf").output().unwrap().status.code(), Some(2));
}

#[test]
fn bench_names_a_matrix_that_it_skips() {
    let desk = Desk::new();
    desk.save("w.safetensors", [waves("w", &[8, 64]), entry("ids", &[2, 2], vec![1i64; 4])]);
    desk.notes_all("bench w.safetensors", &["skipped 1 matrix", "\"ids\" in int64"]);
}

#[test]
fn an_extension_chooses_the_format_in_any_case() {
    let desk = Desk::new();
    desk.save("w.safetensors", [waves("w", &[8, 64])]);
    desk.run("unpack w.safetensors -o W.NPY");
    assert!(desk.read("W.NPY").starts_with(b"\x93NUMPY"));
}

#[test]
fn an_old_file_of_no_known_model_asks_for_the_flag() {
    let desk = Desk::new();
    desk.write("old.sbs", include_bytes!("../../../formats/tests/data/gemma/sbs/v0.1.4_notoc.sbs"));
    desk.fails("unpack old.sbs -o out/", &["the model must be named", "use --model"]);
}

#[test]
fn an_old_file_whose_nuq_layout_is_unclear_asks_for_the_flag() {
    let desk = Desk::new();
    // Zeros are a matrix of this model in both layouts.
    let zeros = vec![0; Codec::Nuq.stream_bytes(640 * 2048)];
    let mut file = BlobWriter::new(Vec::new()).unwrap();
    file.add(Key::new("2linear_w_0").unwrap(), &zeros).unwrap();
    desk.write("old.sbs", file.finish().unwrap());
    let inspect = "inspect old.sbs --model gemma3-270m";
    desk.fails(inspect, &["NUQ layout cannot be told", "use --nuq-layout"]);
    let report = desk.json(&format!("{inspect} --nuq-layout tables-first"));
    assert_eq!(report["tensors"][0]["shape"], json!([640, 2048]));
}

#[test]
fn nothing_is_clipped_or_skipped_unseen() {
    let desk = Desk::new();
    let wide = [entry("d", &[2], vec![0.5, 1e300]), entry("n", &[1], vec![16_777_217i64])];
    desk.save("model", wide.into_iter().chain([entry("w", &[4, 4], vec![3f32; 16])]));
    desk.fails("pack model -o m.sbs --tensor d=f32", &["\"d\"", "value 1 is 1e300"]);
    desk.fails("pack model -o m.sbs --tensor n=i8", &["no float tensor matches"]);
    for (bits, notes) in [(1, 1), (2, 0)] {
        let report = desk.json(&format!("pack model -o m.sbs --prune w=1 --codec fixed16:{bits}"));
        assert_eq!(report["notes"].as_array().unwrap().len(), notes, "{report}");
    }

    desk.save(
        "a",
        [
            entry("d", &[], vec![0.1]),
            entry("n", &[], vec![16_777_217i64]),
            entry("same", &[], vec![7u8]),
        ],
    );
    desk.save(
        "b",
        [
            entry("d", &[], vec![0.1f32]),
            entry("n", &[], vec![16_777_216]),
            entry("same", &[], vec![7f64]),
        ],
    );
    let differences = desk.json("diff a b");
    assert_eq!(
        [0, 1, 2].map(|i| &differences["tensors"][i]["status"]),
        ["values_differ", "values_differ", "equal"]
    );
}

#[test]
fn fixed16_layers_are_read_with_their_own_exponent_bits() {
    let desk = Desk::new();
    desk.write("layer/bias.raw", 0f32.to_le_bytes());
    desk.write("layer/mask.raw", 1f32.to_le_bytes());
    desk.write("layer/fixed16_weights.raw", 4096i16.to_le_bytes());
    desk.fails("inspect layer", &["--lyra-fixed16"]);
    for (options, weight) in
        [("--codec fixed16:4", 2.0), ("--lyra-fixed16 2 --codec fixed16:4", 0.5)]
    {
        desk.run(&format!("pack layer -o l.sbs {options}"));
        assert_eq!(desk.floats("l.sbs"), [weight]);
    }
}

#[test]
fn an_edge_tpu_output_is_listed_and_untiled() {
    let desk = Desk::new();
    desk.write("m.tflite", crate::tflite::model(&[&crate::tflite::sample_layers()[0]], &[0]));
    let layer = &desk.json("inspect m.tflite")["operators"][0]["outputs"][0];
    assert_eq!(
        json!(["dtype", "shape", "zero_point"].map(|key| &layer[key])),
        json!(["int8", [2, 2, 3], 2])
    );

    // Each column is a tile, each pixel is padded to four bytes, and the device adds 128.
    desk.write("raw", Vec::from_iter(128..144));
    let dense = [0u8, 1, 2, 8, 9, 10, 4, 5, 6, 12, 13, 14].map(f32::from);
    desk.run("relayout m.tflite --layer 0 --input raw -o y.npy");
    assert_eq!(desk.floats("y.npy"), dense);
    desk.run("relayout m.tflite --layer 0 --input raw -o y.npy --dequantize");
    assert_eq!(desk.floats("y.npy"), dense.map(|x| (x - 2.0) / 2.0));
    desk.fails("relayout m.tflite --layer 1 --input raw -o y.npy", &["no output layer 1"]);
    desk.write("raw", [0; 15]);
    desk.fails("relayout m.tflite --layer 0 --input raw -o y.npy", &["raw", "not 15"]);
}

#[test]
fn single_arrays_are_paired_whatever_their_names() {
    let desk = Desk::new();
    for (name, value) in [("a.npy", 1f64), ("b.npy", 3.0)] {
        desk.save_npy(
            name,
            "{'descr': '<f8', 'fortran_order': False, 'shape': (1, 1)}",
            &value.to_le_bytes(),
        );
    }
    assert_eq!(desk.json("diff a.npy b.npy")["tensors"][0]["distortion"]["max_error"], 2.0);
    let notes = desk.json("average a.npy b.npy -o mean.sbs")["notes"].to_string();
    assert!(notes.contains("--tensor 'a=i8'") && desk.floats("mean.sbs") == [2.0]);
    desk.fails("pack a.npy -o a.npy", &["cannot be named .npy"]);
}

#[test]
fn files_of_another_model_in_the_output_folder_are_pointed_out() {
    let desk = Desk::new();
    desk.save("model", [waves("w", &[2])]);
    desk.write("used/tokenizer.json", "{}");
    let output = desk.command("unpack model -o used/").output().unwrap();
    assert!(
        output.status.success()
            && String::from_utf8_lossy(&output.stderr).contains("tokenizer.json was in")
    );
}
