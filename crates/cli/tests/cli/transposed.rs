//! Weights that are not `[out, in]`.

use packmat_tensor::{Encoding, Entry, Ggml, PackOptions, bf16, pack};

use crate::{Desk, entry, waves};

const SQUARE: &str = "h.0.attn.c_proj.weight";
const WIDE: &str = "h.0.mlp.c_fc.weight";

/// Its wide matrix has more values than one task reads, and columns that no task ends with.
fn gpt2() -> Desk {
    let desk = Desk::new();
    let wide = waves(WIDE, &[128, 320]).to_f32().unwrap().into_iter().map(bf16::from_f32);
    let odd = waves("h.0.mlp.c_proj.weight", &[333, 128]);
    let tensors = [waves(SQUARE, &[128, 128]), entry(WIDE, &[128, 320], wide.collect()), odd];
    desk.save(
        "gpt2/model.safetensors",
        tensors.into_iter().chain([waves("h.0.mlp.c_fc.bias", &[320])]),
    );
    desk.write("gpt2/config.json", r#"{"model_type": "gpt2"}"#);
    desk
}

fn save_input(desk: &Desk, len: usize) -> Vec<f32> {
    let x = waves("x", &[len]).to_f32().unwrap();
    let header = format!("{{'descr': '<f4', 'fortran_order': False, 'shape': ({len},)}}");
    desk.save_npy("x.npy", &header, bytemuck::cast_slice(&x));
    x
}

#[track_caller]
fn assert_results(desk: &Desk, expected: impl Iterator<Item = f64>) {
    let found = desk.floats("y.npy");
    let expected = Vec::from_iter(expected);
    assert_eq!(found.len(), expected.len());
    for (&found, expected) in found.iter().zip(expected) {
        assert!((f64::from(found) - expected).abs() < 1e-4, "{found} is not {expected}");
    }
}

/// A copy as release 0.2 packed it, which did not turn the matrices by itself.
fn pack_unturned(desk: &Desk, output: &str, codec: impl Into<Encoding>) {
    let store = desk.open("gpt2");
    let store = store.with_entries(store.entries().iter().cloned().map(Entry::unoriented)).unwrap();
    let mut file = Vec::new();
    pack(&store, &mut file, &PackOptions::default().codec(codec), &()).unwrap();
    desk.write(output, file);
}

#[test]
fn every_form_gives_the_models_own_product_with_a_flag_and_without() {
    let desk = gpt2();
    desk.run("pack gpt2 -o named.sbs --codec keep --transpose *.c_*");
    desk.run("pack gpt2 -o turned.sbs --codec keep");
    assert!(desk.read("named.sbs") == desk.read("turned.sbs"));
    desk.run("pack gpt2 -o turned.gguf --codec f32");
    pack_unturned(&desk, "unturned.sbs", Encoding::Keep);
    let x = save_input(&desk, 128);
    for (name, cols) in [(SQUARE, 128), (WIDE, 320)] {
        let weights = desk.open("gpt2").get(name).unwrap().to_f32().unwrap();
        let dot = |col: usize| {
            (0..128).map(|row| f64::from(x[row]) * f64::from(weights[row * cols + col])).sum()
        };
        for model in ["gpt2", "turned.sbs", "turned.gguf", "unturned.sbs"] {
            for flag in ["", " --untransposed"] {
                assert_eq!(
                    desk.notes(&format!("apply {model} {name} --input x.npy -o y.npy{flag}")),
                    ""
                );
                assert_results(&desk, (0..cols).map(dot));
            }
        }
    }
}

#[test]
fn a_compressed_matrix_that_was_not_turned_is_refused_until_it_is_packed_again() {
    let desk = gpt2();
    save_input(&desk, 128);
    pack_unturned(&desk, "blocks.sbs", Ggml::Q8_0);
    let apply = |model: &str| format!("apply {model} {SQUARE} --input x.npy -o y.npy");
    desk.fails(&apply("blocks.sbs"), &["q8_0", "transpose it"]);
    desk.fails("pack blocks.sbs -o again.sbs --transpose *.c_*", &["compressed"]);
    desk.notes_all("pack blocks.sbs -o again.sbs --codec i8", &["requantized"]);
    assert!(desk.open("again.sbs").get(SQUARE).unwrap().is_transposed());
    assert!(desk.json("diff gpt2 again.sbs")["mean_snr_db"].as_f64().unwrap() > 40.0);
    desk.run(&apply("again.sbs"));
}

#[test]
fn a_part_of_a_model_shows_its_layout_by_a_neighbour_or_by_the_config_beside_it() {
    let desk = gpt2();
    desk.run("unpack gpt2 --only *c_proj* -o both.safetensors");
    desk.run("unpack gpt2 --only *attn* -o gpt2/part.safetensors");
    for part in ["both.safetensors", "gpt2/part.safetensors"] {
        assert!(desk.open(part).get(SQUARE).unwrap().has_inputs_first(), "{part}");
    }
}

#[test]
fn a_square_matrix_that_could_lie_either_way_is_multiplied_only_as_the_user_says() {
    let desk = gpt2();
    let x = save_input(&desk, 128);
    let square = waves(SQUARE, &[128, 128]);
    let weights = square.to_f32().unwrap();
    let product = |step_of_output: usize, step_of_input: usize| {
        let weight = |out: usize, at: usize| weights[out * step_of_output + at * step_of_input];
        let dot = |out| (0..128).map(|at| f64::from(x[at]) * f64::from(weight(out, at))).sum();
        Vec::<f64>::from_iter((0..128).map(dot)).into_iter()
    };
    desk.save("lone/model.safetensors", [square]);
    desk.run("pack lone -o lone.sbs --codec keep");
    let apply = |model: &str| format!("apply {model} {SQUARE} --input x.npy -o y.npy");
    for model in ["lone", "lone.sbs"] {
        desk.fails(&apply(model), &["[in, out]", "--untransposed=false"]);
        desk.run(&(apply(model) + " --untransposed"));
        assert_results(&desk, product(1, 128));
        desk.run(&(apply(model) + " --untransposed=false"));
        assert_results(&desk, product(128, 1));
    }
    desk.write("lone/config.json", r#"{"model_type": "gpt_bigcode"}"#);
    desk.run(&apply("lone"));
    assert_results(&desk, product(128, 1));
}

#[test]
fn the_config_beside_a_file_is_one_of_its_inputs() {
    let desk = gpt2();
    desk.fails("pack gpt2/model.safetensors -o gpt2/config.json", &["one of the inputs"]);
    desk.run("unpack gpt2/model.safetensors --dtype f32 -o gpt2/model.safetensors");
}

#[test]
fn without_a_sign_of_the_layout_a_misfit_gets_a_hint() {
    let desk = gpt2();
    save_input(&desk, 128);
    desk.save("lone", [waves(WIDE, &[128, 320])]);
    let apply = format!("apply lone {WIDE} --input x.npy -o y.npy");
    desk.fails(&apply, &["[128, 320]", "--untransposed"]);
    desk.fails("pack gpt2 -o again.sbs --transpose *.bias", &["no float matrix matches"]);
}

#[test]
fn unpacking_turns_them_back_after_any_steps() {
    let desk = gpt2();
    desk.run("pack gpt2 -o turned.sbs --codec keep --transpose *.c_*");
    desk.run("pack turned.sbs -o again.sbs --codec f32 --transpose *.c_*");
    desk.run("average again.sbs gpt2 --codec keep -o mean.sbs");
    desk.run("pack turned.sbs -o turned.gguf --codec keep");
    for file in ["turned.sbs", "again.sbs", "mean.sbs", "turned.gguf"] {
        let packed = desk.open(file);
        let wide = packed.get(WIDE).unwrap();
        assert!(wide.is_transposed() && wide.shape()[..] == [320, 128], "{file}");
        assert!(desk.run(&format!("inspect {file}")).contains("transposed"));
        desk.run(&format!("unpack {file} -o back.safetensors"));
        desk.assert_same_tensors("back.safetensors", "gpt2");
    }
}

#[test]
fn compressed_ones_are_compared_and_unpacked_the_right_way_round() {
    let desk = gpt2();
    for choice in ["--codec i8", "--codec tcq5", "--prune *.weight=1"] {
        desk.run(&format!("pack gpt2 -o turned.sbs --transpose {SQUARE} {choice}"));
        desk.run("unpack turned.sbs -o back.safetensors");
        for other in ["turned.sbs", "back.safetensors"] {
            let differences =
                packmat_tensor::diff(&desk.open("gpt2"), &desk.open(other), &()).unwrap();
            let worst = &differences[0].comparison;
            let is_close =
                matches!(worst, packmat_tensor::Comparison::Values(error) if error.snr_db() > 20.0);
            assert!(is_close, "{choice}, {other}: {worst:?}");
        }
    }
}

#[test]
fn a_convolution_takes_whole_patches() {
    let desk = Desk::new();
    let filters = waves("conv", &[4, 3, 5]);
    desk.save("model.safetensors", [filters.clone()]);
    let x = save_input(&desk, 15);
    desk.run("apply model.safetensors conv --input x.npy -o y.npy");
    let dot =
        |filter: &[f32]| filter.iter().zip(&x).map(|(&w, &x)| f64::from(w) * f64::from(x)).sum();
    assert_results(&desk, filters.to_f32().unwrap().chunks(15).map(dot));

    save_input(&desk, 3);
    desk.fails(
        "apply model.safetensors conv --input x.npy -o y.npy",
        &["[4, 3, 5]", "[batch, 15]"],
    );
}
