//! Every type decodes to ggml's own bits. These tests also run on the emulated targets.

use packmat_kernels::Product;
use packmat_tensor::{DType, Ggml, Target};

use super::{bits, sample};
use crate::assert_fails;

#[test]
fn every_type_with_a_formula_decodes_bit_for_bit() {
    let mut seen = Vec::new();
    for file in ["quantized", "blocks", "q2_0", "lattice"] {
        let expected = sample(&format!("{file}.safetensors"));
        for entry in sample(&format!("{file}.gguf")).entries() {
            let expected = bits(&expected.get(entry.name()).unwrap().to_f32().unwrap());
            assert!(bits(&entry.to_f32().unwrap()) == expected, "{entry:?} of {file}");
            let Some(matrix) = entry.ggml().unwrap() else { continue };
            seen.push(matrix.codec());
            for target in Target::supported() {
                for range in
                    [0..expected.len(), 0..1, 37..1500, expected.len() - 300..expected.len()]
                {
                    let mut part = vec![f32::NAN; range.len()];
                    matrix.decode(target, range.start, &mut part).unwrap();
                    assert!(
                        bits(&part) == expected[range.clone()],
                        "{range:?} of {entry:?} on {target}"
                    );
                }
            }
        }
    }
    let readable = Ggml::ALL.iter().filter(|codec| codec.layout().is_ok());
    assert_eq!(readable.filter(|codec| seen.contains(codec)).count(), 25);
}

#[test]
fn the_extreme_scales_of_the_small_floats() {
    let first_value = |codec: Ggml, scale: u8| {
        // The number 1 stands for the level 1.
        let mut block = vec![0x11; codec.block_bytes()];
        block[0] = scale;
        let bytes = packmat_tensor::Bytes::new(block);
        let entry =
            packmat_tensor::Entry::from_bytes("", DType::Ggml(codec), [codec.block_len()], bytes);
        f64::from(entry.unwrap().to_f32().unwrap()[0])
    };
    for byte in 0..=255 {
        assert_eq!(first_value(Ggml::MXFP4, byte), 2f64.powi(i32::from(byte) - 128));
        let fraction = f64::from(byte % 8);
        let expected = match i32::from(byte / 8 % 16) {
            _ if byte == 0x7F => 0.0,
            0 => fraction / 1024.0,
            exponent => (8.0 + fraction) * 2f64.powi(exponent - 11),
        };
        assert_eq!(first_value(Ggml::NVFP4, byte), expected);
    }
}

#[test]
fn the_plain_8_bit_floats() {
    let bytes = packmat_tensor::Bytes::new(Vec::from_iter(0..=255));
    let entry =
        packmat_tensor::Entry::from_bytes("", DType::Ggml(Ggml::F8_E4M3), [256], bytes).unwrap();
    let value = |byte: i32| {
        let magnitude = match (byte / 8 % 16, f64::from(byte % 8)) {
            (15, 7.0) => f64::NAN,
            (0, fraction) => fraction / 512.0,
            (exponent, fraction) => (8.0 + fraction) * 2f64.powi(exponent - 10),
        };
        (if byte < 128 { magnitude } else { -magnitude }) as f32
    };
    for target in Target::supported() {
        for range in [0..256, 125..130] {
            let mut values = vec![0.0; range.len()];
            entry
                .ggml()
                .unwrap()
                .unwrap()
                .decode(target, range.start as usize, &mut values)
                .unwrap();
            for (found, expected) in values.into_iter().zip(range.map(value)) {
                assert!(
                    found.to_bits() == expected.to_bits() || found.is_nan() && expected.is_nan()
                );
            }
        }
    }
}

#[test]
fn the_types_of_activations_are_refused_by_name() {
    let store = sample("opaque.gguf");
    for entry in ["Q8_1", "Q8_K"].map(|name| store.get(name).unwrap()) {
        let name = entry.name().to_lowercase();
        assert_eq!(entry.dtype().to_string(), name);
        assert_fails(entry.to_f32(), &format!("copies {name} tensors"));
        assert_fails(entry.decoded(DType::F32), &name);
        assert!(Product::of(entry).unwrap_err().to_string().contains(&name));
    }
}
