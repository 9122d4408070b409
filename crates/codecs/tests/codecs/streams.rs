//! The flat codecs, against gemma.cpp's outputs and against plain definitions.

use packmat_codecs::{Codec, Distortion, Encoded, Error, Fixed, Stream, Target};
use rand::{Rng, SeedableRng, rngs::SmallRng};
use safetensors::SafeTensors;
use serde_json::Value;

use crate::{bits, gaussian, squared_error};

const LOSSY: [Codec; 3] = [Codec::I8, Codec::Sfp, Codec::Nuq];

fn data(name: &str) -> Vec<u8> {
    std::fs::read(format!("{}/tests/data/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

fn floats(bytes: &[u8]) -> Vec<f32> {
    bytes.chunks(4).map(bytemuck::pod_read_unaligned).collect()
}

/// Encodes on every target, which must all write the same bytes, and decodes.
fn round_trip(codec: Codec, values: &[f32]) -> Vec<f32> {
    let encoded = Encoded::new(Target::default(), codec, values).unwrap();
    for target in Target::supported().skip(1) {
        assert!(Encoded::new(target, codec, values).unwrap() == encoded, "{codec} on {target}");
    }
    encoded.stream().to_vec(Target::default())
}

fn for_each_reference(check: impl Fn(&Value, &dyn Fn(&str) -> Option<Vec<u8>>)) {
    let cases: Vec<Value> = serde_json::from_slice(&data("manifest.json")).unwrap();
    assert_eq!(cases.len(), 19);
    for case in &cases {
        let bytes = data(case["file"].as_str().unwrap());
        let file = SafeTensors::deserialize(&bytes).unwrap();
        check(case, &|name| Some(file.tensor(name).ok()?.data().to_vec()));
    }
}

#[test]
fn decoders_match_the_reference_on_any_range() {
    for_each_reference(|case, tensor| {
        for codec in LOSSY {
            let Some(bytes) = tensor(codec.name()) else { continue };
            let expected = floats(&tensor(&format!("{codec}.decoded")).unwrap());
            let stream = Stream::new(codec, &bytes, expected.len()).unwrap();
            let mut rng = SmallRng::seed_from_u64(1);
            let mut ranges = vec![(0, expected.len())];
            ranges.extend(
                (0..12).map(|_| (rng.random_range(0..=expected.len()), rng.random_range(0..400))),
            );
            for (target, (start, len)) in
                Target::supported().flat_map(|t| ranges.iter().map(move |&r| (t, r)))
            {
                let range = start..expected.len().min(start + len);
                let got = stream.slice(range.clone()).unwrap().to_vec(target);
                assert!(
                    bits(&got) == bits(&expected[range]),
                    "{codec} on {target}: {}",
                    case["file"]
                );
            }
        }
    });
}

#[test]
fn encoders_lose_no_more_than_the_original() {
    for_each_reference(|case, tensor| {
        let input = floats(&tensor("input").unwrap());
        for codec in LOSSY {
            let Some(theirs) = tensor(&format!("{codec}.decoded")) else { continue };
            let scale =
                if codec.is_scaled() { case["scale"].as_f64().unwrap() as f32 } else { 1.0 };
            let theirs: Vec<f32> = floats(&theirs).iter().map(|x| x * scale).collect();
            let ours = squared_error(&input, &round_trip(codec, &input));
            let theirs = squared_error(&input, &theirs);
            assert!(ours <= theirs, "{codec} {}: {ours:e} against {theirs:e}", case["file"]);
        }
    });
}

#[test]
fn bf16_refuses_exactly_what_rounds_to_infinity() {
    for (target, bits) in Target::supported()
        .flat_map(|target| (0x7F7F_7FFE..0x7F7F_8002).map(move |bits| (target, bits)))
    {
        let value = -f32::from_bits(bits);
        let is_refused = Encoded::new(target, Codec::Bf16, &[value; 40]).is_err();
        assert_eq!(is_refused, half::bf16::from_f32(value).is_infinite(), "{bits:x} on {target}");
    }
}

#[test]
fn bf16_matches_the_reference_unless_it_would_overflow() {
    for_each_reference(|_, tensor| {
        let mut input = Vec::new();
        let mut expected = Vec::new();
        for (x, &half) in
            floats(&tensor("input").unwrap()).into_iter().zip(tensor("bf16").unwrap().as_chunks().0)
        {
            if x.is_finite() && half::bf16::from_le_bytes(half).is_infinite() {
                assert!(matches!(
                    Encoded::new(Target::default(), Codec::Bf16, &[x]),
                    Err(Error::TooLarge { .. })
                ));
            } else {
                input.push(x);
                expected.extend(half);
            }
        }
        assert!(
            Target::supported()
                .all(|t| Encoded::new(t, Codec::Bf16, &input).unwrap().bytes() == expected)
        );
    });
}

#[test]
fn statistics_match_the_reference() {
    for_each_reference(|case, tensor| {
        let Some(expected) = case["stats"].get("nuq") else { return };
        let source = floats(&tensor("scaled").or_else(|| tensor("input")).unwrap());
        let decoded = floats(&tensor("nuq.decoded").unwrap());
        let got = Distortion::between(Target::default(), &source, &decoded).unwrap();
        assert!(
            Target::supported()
                .all(|target| Distortion::between(target, &source, &decoded) == Ok(got))
        );
        assert_eq!(got.exact(), expected["exact"]);
        assert_eq!(got.sign_flips(), expected["sign_flips"]);
        assert_eq!(got.max_error(), expected["max_l1"].as_f64().unwrap() as f32);
        let snr = 10.0
            * (squared_error(&source, &vec![0.0; source.len()]) / squared_error(&source, &decoded))
                .log10();
        assert!((got.snr_db() - snr).abs() < 1e-5);
    });
}

#[test]
fn every_byte_and_half_decodes_exactly() {
    let bytes: Vec<u8> = (0..=255).collect();
    let halves: Vec<half::f16> = (0..=u16::MAX).map(half::f16::from_bits).collect();
    let brains: Vec<half::bf16> = (0..=u16::MAX).map(half::bf16::from_bits).collect();
    for target in Target::supported() {
        let sfp = Stream::new(Codec::Sfp, &bytes, 256).unwrap().to_vec(target);
        assert_eq!(bits(&sfp), bits(&floats(&data("sfp/decode.f32"))));
        let wide = bits(&Stream::from(&halves[..]).to_vec(target));
        assert!(
            wide.into_iter().eq(halves.iter().map(|half| half.to_f32_const().to_bits())),
            "{target}"
        );
        assert!(
            bits(&Stream::from(&brains[..]).to_vec(target))
                .into_iter()
                .eq((0..=0xFFFF).map(|half| half << 16))
        );
    }
}

#[test]
fn sfp_rounds_correctly() {
    let levels = &floats(&data("sfp/decode.f32"))[..128];
    let near = |x: f32| [x.next_down(), x, x.next_up()];
    let inputs: Vec<f32> =
        levels.windows(2).flat_map(|p| near(p[0].midpoint(p[1]))).chain([1.875]).collect();
    for (x, y) in inputs.iter().zip(round_trip(Codec::Sfp, &inputs)) {
        assert!(levels.iter().all(|level| (x - y).abs() <= (x - level).abs()), "{x} became {y}");
    }
}

#[test]
fn gaussian_weights_beat_the_original() {
    let values = gaussian(16_384, 0.02);
    for (codec, original) in [(Codec::I8, 43.85), (Codec::Sfp, 31.0), (Codec::Nuq, 21.45)] {
        let snr = Distortion::between(Target::default(), &values, &round_trip(codec, &values))
            .unwrap()
            .snr_db();
        assert!(snr > original, "{codec}: {snr}");
    }
}

#[test]
fn large_and_tiny_tensors_are_scaled_not_clipped() {
    for largest in [1e-37, 1e-9, 1.876, 1.9375, 1.999, 2.0, 300.0, 1e30, f32::MAX] {
        let mut values: Vec<f32> =
            gaussian(300, 0.25).iter().map(|x| x.clamp(-1.0, 1.0) * largest).collect();
        values[299] = -largest;
        for (codec, floor) in [(Codec::I8, 39.0), (Codec::Sfp, 30.0), (Codec::Nuq, 20.0)] {
            let snr = Distortion::between(Target::default(), &values, &round_trip(codec, &values))
                .unwrap()
                .snr_db();
            assert!(snr > floor, "{codec} up to {largest:e}: {snr} dB");
        }
    }
    for codec in [Codec::Sfp, Codec::Nuq] {
        let error =
            codec.encode(Target::default(), &[0.0, 1.95], 1.0, &mut vec![0; codec.stream_bytes(2)]);
        assert_eq!(error, Err(Error::TooLarge { index: 1, value: 1.95 }));
    }
    assert_eq!(
        Encoded::new(Target::default(), Codec::F16, &[7e4]),
        Err(Error::TooLarge { index: 0, value: 7e4 })
    );
}

#[test]
fn plain_groups_stay_exact() {
    let subnormal = f32::from_bits(0x0003_0000);
    for codec in LOSSY {
        let groups: Vec<f32> = [0.0, 0.75, -1.5, 0.0].iter().flat_map(|&x| [x; 256]).collect();
        assert_eq!(round_trip(codec, &groups), groups, "{codec}");
        assert_eq!(round_trip(codec, &[subnormal; 200]), [subnormal; 200], "{codec}");
        assert_eq!(round_trip(codec, &[]), [0.0; 0]);
    }
    let once = round_trip(Codec::Nuq, &gaussian(1000, 0.1));
    assert_eq!(round_trip(Codec::Nuq, &once), once);
}

#[test]
fn nuq_resolves_small_values_beside_huge_outliers() {
    for deviation in [1e-2, 1e-3, 1e-5] {
        let mut values = gaussian(256, deviation);
        (values[3], values[200]) = (1.5, -1.0);
        let error = squared_error(&values, &round_trip(Codec::Nuq, &values));
        assert!(error < 256.0 * 0.013 * f64::from(deviation).powi(2), "{deviation}: {error:e}");
    }
}

#[test]
fn nan_and_infinity_are_named() {
    for (index, bad) in [
        (0, f32::NAN),
        (131, f32::NAN),
        (255, f32::NEG_INFINITY),
        (4200, f32::INFINITY),
        (4299, f32::NAN),
    ] {
        let mut values = gaussian(4300, 0.1);
        values[index] = bad;
        for (codec, target) in
            LOSSY.into_iter().flat_map(|c| Target::supported().map(move |t| (c, t)))
        {
            let error = codec
                .encode(target, &values, 1.0, &mut vec![0; codec.stream_bytes(4300)])
                .unwrap_err();
            assert!(
                matches!(error, Error::NotFinite { index: found, .. } if found == index),
                "{codec}: {error}"
            );
        }
    }
}

#[test]
fn sizes_and_ranges_are_checked() {
    assert!(Stream::new(Codec::Nuq, &[0; 16], 1).is_err());
    assert!(Stream::new(Codec::F32, &[], usize::MAX / 4 + 1).is_err());
    let stream = Stream::from(&[1.0f32, 2.0][..]);
    assert!(stream.slice(1..3).is_err());
    assert_eq!(
        stream.decode(Target::default(), &mut [0.0]),
        Err(Error::Length { expected: 2, found: 1 })
    );
}

#[test]
fn fixed_point_rounds_away_from_zero_and_saturates() {
    let format = Fixed::<i16>::new(14).unwrap();
    assert_eq!(
        [0.25, -0.25, 0.24, 1e9, -1e9].map(|x| format.encode(x)),
        [1, -1, 0, i16::MAX, i16::MIN]
    );
    assert_eq!(format.decode(-3), -1.5);
    assert_eq!(format.product(Fixed::new(1).unwrap()), Fixed::<i32>::new(16).unwrap());
    assert!(Fixed::<i16>::new(16).is_err() && Fixed::<i32>::new(31).is_ok());
}
