//! Our encoders against ggml's errors, and which type each tensor gets.

use packmat_tensor::{
    Calibration, Codec, DType, Encoding, Entry, Ggml, PackOptions, Store, Tensor, Trellis, pack,
};

use super::{rewritten, sample, written};
use crate::{assert_fails, data, list, packed, read_json};

const COLS: usize = 512;

fn one(name: &str, shape: &[usize], values: Vec<f32>) -> Store {
    Store::default()
        .with_entries([Entry::new(name, Tensor::from_values(shape, values).unwrap())])
        .unwrap()
}

fn wavy(len: usize) -> Vec<f32> {
    (0..len).map(|index| (index as f32 * 0.7).sin()).collect()
}

/// The types for which the reference has ggml's errors.
fn without_lattices() -> impl Iterator<Item = Ggml> {
    Ggml::WRITTEN.iter().copied().filter(|codec| !codec.layout().unwrap().is_lattice())
}

/// For each of the reference rows, `Σ weight · error²` over ggml's figure under `key`.
fn against_ggml(
    codec: Encoding,
    options: PackOptions,
    weights: &[f32],
    key: &str,
) -> Option<Vec<f64>> {
    let theirs = read_json(data("gguf/errors.json"))[codec.to_string().to_uppercase()][key].clone();
    let input = sample("quantized.safetensors").get("input").unwrap().to_f32().unwrap();
    let file = rewritten(&one("w", &[16, COLS], input.clone()), &options.codec(codec));
    assert_eq!(file.entries()[0].dtype().to_string(), codec.to_string());
    let decoded = file.entries()[0].to_f32().unwrap();
    let ratio = |((input, decoded), theirs): ((&[f32], &[f32]), &serde_json::Value)| {
        let errors = input.iter().zip(decoded).map(|(&a, &b)| f64::from(a) - f64::from(b));
        let ours: f64 =
            errors.zip(weights).map(|(error, &weight)| f64::from(weight) * error * error).sum();
        if ours == 0.0 { 0.0 } else { ours / theirs.as_f64().unwrap() }
    };
    theirs.is_array().then(|| {
        input.chunks(COLS).zip(decoded.chunks(COLS)).zip(list(&theirs)).map(ratio).collect()
    })
}

#[test]
fn no_row_has_more_error_than_ggml_gives_it() {
    let floats = [Codec::F32, Codec::F16, Codec::Bf16].map(Encoding::from);
    for codec in without_lattices().map(Encoding::from).chain(floats) {
        let ratios =
            against_ggml(codec, PackOptions::default(), &[1.0; COLS], "squared_error").unwrap();
        println!("{codec}: {ratios:.3?}");
        // ggml's figures have nine digits.
        assert!(ratios.iter().all(|&ratio| ratio <= 1.0 + 1e-8), "{codec}: {ratios:.3?}");
    }
}

#[test]
fn with_importance_the_weighted_error_is_below_ggmls() {
    let importance = sample("quantized.safetensors").get("importance").unwrap().to_f32().unwrap();
    let options =
        PackOptions::default().calibration(Calibration::new(one("w", &[COLS], importance.clone())));
    for codec in without_lattices() {
        let against = |key| against_ggml(codec.into(), options.clone(), &importance, key);
        let mut ratios = against("weighted_error_with_importance")
            .or_else(|| against("weighted_error"))
            .unwrap();
        println!("{codec}: {ratios:.3?}");
        // This row has one value besides zeros, so its error is only the luck of rounding a scale to f16.
        ratios.remove(14);
        assert!(ratios.iter().sum::<f64>() < 0.98 * ratios.len() as f64, "{codec}: {ratios:.3?}");
    }
}

#[test]
fn the_lattice_types_come_near_the_least_error_that_their_size_allows() {
    // The first rows are spread like a bell curve.
    let input = sample("quantized.safetensors").get("input").unwrap().to_f32().unwrap();
    let store = one("w", &[4, COLS], input[..4 * COLS].to_vec());
    for codec in [Ggml::IQ3_S, Ggml::IQ3_XXS, Ggml::IQ2_S, Ggml::IQ2_XS, Ggml::IQ2_XXS] {
        let report =
            pack(&store, std::io::sink(), &PackOptions::default().codec(codec), &()).unwrap();
        assert_eq!(report.tensors[0].dtype, DType::Ggml(codec));
        // By Shannon's bound, each bit gains at most 6.02 dB.
        let gap = 6.02 * codec.bits_per_value() - report.tensors[0].distortion.unwrap().snr_db();
        assert!(gap < 3.6, "{codec}: {gap} dB");
    }
}

#[test]
fn rows_that_are_not_whole_blocks_get_the_nearest_type() {
    for (codec, cols, expected) in [
        (Ggml::Q4_K, 256, "q4_k"),
        (Ggml::Q4_K, 576, "iq4_nl"),
        (Ggml::IQ4_XS, 96, "iq4_nl"),
        (Ggml::IQ2_S, 96, "iq4_nl"),
        (Ggml::Q5_K, 96, "q5_0"),
        (Ggml::Q6_K, 96, "q8_0"),
        (Ggml::Q4_0, 100, "f16"),
        (Ggml::Q4_K, 100, "f16"),
    ] {
        let store = one("w", &[3, cols], wavy(3 * cols));
        let report =
            pack(&store, std::io::sink(), &PackOptions::default().codec(codec), &()).unwrap();
        let packed = &report.tensors[0];
        assert_eq!(packed.dtype.to_string(), expected);
        assert_eq!(packed.misfit.is_some(), expected != codec.name());
        assert!(packed.distortion.unwrap().snr_db() > 20.0);
    }
}

#[test]
fn an_output_matrix_gets_at_least_six_bits() {
    for (name, cols, expected) in [
        ("lm_head.weight", 256, Ggml::Q6_K),
        ("output.weight", 96, Ggml::Q8_0),
        ("token_embd.weight", 256, Ggml::Q6_K),
    ] {
        let file = rewritten(
            &one(name, &[2, cols], wavy(2 * cols)),
            &PackOptions::default().codec(Ggml::Q4_0),
        );
        assert_eq!(file.entries()[0].dtype(), DType::Ggml(expected), "{name}");
    }
}

#[test]
fn the_same_blocks_go_into_an_sbs_file_and_out_again() {
    let store = one("w", &[5, 256], wavy(5 * 256));
    for &codec in Ggml::WRITTEN {
        let options = PackOptions::default().codec(codec);
        let in_sbs = Store::from_bytes(packed(&store, &options)).unwrap();
        for in_gguf in [rewritten(&store, &options), rewritten(&in_sbs, &PackOptions::default())] {
            assert!(in_gguf.entries()[0].same_bytes(&in_sbs.entries()[0]).unwrap(), "{codec}");
        }
    }
}

#[test]
fn what_cannot_be_written_is_refused_with_its_cause() {
    let usual = PackOptions::default();
    let matrix = one("w", &[2, 32], wavy(64));
    assert_fails(written(&matrix, &usual.clone().codec(Codec::Nuq)), "GGUF has no type nuq");
    assert_fails(
        written(&matrix, &usual.clone().tensor("w", Trellis::Tcq4)),
        "GGUF has no type tcq4",
    );
    assert_fails(written(&matrix, &usual.clone().codec(Ggml::IQ1_S)), "does not write it");
    assert_fails(written(&one(&"n".repeat(64), &[2], wavy(2)), &usual), "limit of 63");
    assert_fails(written(&one("w", &[1; 5], wavy(1)), &usual), "limit of 4");
    for (value, cause) in [(f32::NAN, "value 40 is NaN"), (1e8, "value 40 is 1e8")] {
        let mut values = wavy(64);
        values[40] = value;
        let insisting = usual.clone().tensor("w", Ggml::Q8_0);
        assert_fails(written(&one("w", &[2, 32], values), &insisting), cause);
    }
    assert_fails("Q4_K_M".parse::<Encoding>(), "one type, such as q4_k");
    assert_fails("iq1_s".parse::<Encoding>(), "iq1_s");
    assert_eq!("Q4_K".parse::<Encoding>().unwrap(), Ggml::Q4_K.into());
    assert_eq!("BF16".parse::<Encoding>().unwrap(), Codec::Bf16.into());
}
