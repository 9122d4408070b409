use packmat_kernels::Target;
use packmat_kernels::reduce::{Accumulation, dot, sum, sum_of_squares};
use packmat_tensor::{Codec, Stream, Tensor, bf16};
use rand::{Rng, SeedableRng, rngs::SmallRng};

use crate::{gaussian, plain_product, targets};

const METHODS: [Accumulation; 3] =
    [Accumulation::F64, Accumulation::Compensated, Accumulation::F32];

#[test]
fn every_length_offset_and_pair_of_codecs() {
    let encode = |seed| {
        Codec::ALL
            .iter()
            .map(move |&codec| Tensor::encode(codec, [4500], &gaussian(4500, 2.0, seed)).unwrap())
    };
    let firsts: Vec<_> = encode(1).collect();
    let seconds: Vec<_> = encode(2).collect();
    for target in targets() {
        // The longest are decoded in several parts, and 4200 pairs each codec with itself.
        for len in (0..=5 * target.lanes()).chain([700, 1201, 4200, 4201]) {
            for (index, first) in firsts.iter().enumerate() {
                let a =
                    first.stream().unwrap().slice(len * 37 % 299..len * 37 % 299 + len).unwrap();
                let b = seconds[(index + len) % seconds.len()]
                    .stream()
                    .unwrap()
                    .slice(3..3 + len)
                    .unwrap();
                let x = a.to_vec(target);
                let y = b.to_vec(target);
                let plain = |y: &[f32]| plain_product(&x, y, len.max(1)).iter().sum::<f64>();
                for method in METHODS {
                    // The reference rounds each value once more, when it applies the scale.
                    let relative = if method == Accumulation::F32 { 2e-6 } else { 1.3e-7 };
                    let near = |got: f64, y: &[f32]| {
                        let magnitudes: f64 =
                            x.iter().zip(y).map(|(x, y)| f64::from(x * y).abs()).sum();
                        (got - plain(y)).abs() <= relative * magnitudes
                    };
                    assert!(
                        near(sum(target, a, method), &vec![1.0; len]),
                        "{a:?} {method:?} on {target}"
                    );
                    assert!(
                        near(sum_of_squares(target, a, method), &x),
                        "{a:?} {method:?} on {target}"
                    );
                    assert!(
                        near(dot(target, a, b, method).unwrap(), &y),
                        "{a:?} {b:?} {method:?} on {target}"
                    );
                }
            }
        }
    }
}

#[test]
fn nan_and_infinity_come_through() {
    for (target, method) in targets().flat_map(|target| METHODS.map(|method| (target, method))) {
        for (at, bad) in
            [(0, f32::NAN), (70, f32::NAN), (0, f32::INFINITY), (70, f32::NEG_INFINITY)]
        {
            let mut values = [1.0; 71];
            values[at] = bad;
            let same = |got: f64, expected: f32| {
                got == expected.into() || got.is_nan() && expected.is_nan()
            };
            assert!(same(sum(target, &values[..], method), bad));
            assert!(same(sum_of_squares(target, &values[..], method), bad * bad));
            assert!(same(dot(target, &values[..], &[2f32; 71][..], method).unwrap(), bad));
        }
    }
    assert!(dot(Target::default(), &[1f32][..], &[1f32; 2][..], Accumulation::F64).is_err());
}

/// The f64 sum of `len` bf16 values that are `usual`, but for some at given places.
fn sum_of_bf16(target: Target, len: usize, usual: f32, others: &[(usize, bf16)]) -> f64 {
    let mut values = vec![bf16::from_f32(usual); len];
    others.iter().for_each(|&(at, value)| values[at] = value);
    sum(target, &values[..], Accumulation::F64)
}

#[test]
fn bf16_of_every_exponent_and_sign_is_widened_exactly() {
    for target in targets() {
        // Every exponent of both signs, with the least mantissa, the next and the greatest.
        for bits in (0..=u16::MAX).filter(|bits| matches!(bits % 128, 0 | 1 | 127)) {
            let value = bf16::from_bits(bits);
            let expected = f64::from(f32::from_bits(u32::from(bits) << 16));
            let at = usize::from(bits) % 71;
            let got = sum_of_bf16(target, 71, 0.0, &[(at, value)]);
            assert!(got == expected || got.is_nan() && expected.is_nan(), "{value} on {target}");
        }
    }
}

#[test]
fn bf16_sums_have_the_range_and_the_digits_of_f64() {
    for target in targets() {
        let largest = bf16::MAX.to_f32();
        assert_eq!(sum_of_bf16(target, 200, largest, &[]), 200.0 * f64::from(largest));
        let huge = bf16::from_f32((1u64 << 40) as f32);
        assert_eq!(sum_of_bf16(target, 200, 1.0, &[(0, huge), (129, -huge)]), 198.0);
        let infinities = [(3, bf16::INFINITY), (100, bf16::NEG_INFINITY)];
        assert!(sum_of_bf16(target, 200, 1.0, &infinities).is_nan());
    }
}

/// Values are multiples of 2^-40, so sums of their products are exact in an i128 of 2^-80.
const UNIT: f64 = 1.0 / (1u64 << 40) as f64;

fn on_grid(x: f64) -> (f32, i128) {
    let value = ((x / UNIT).round() * UNIT) as f32;
    (value, (f64::from(value) / UNIT) as i128)
}

/// Pairs whose second half cancels the first, with the exact result and the condition number.
fn ill_conditioned(seed: u64, ones: bool) -> (Vec<f32>, Vec<f32>, f64, f64) {
    const LEN: usize = 24_576;
    let mut rng = SmallRng::seed_from_u64(seed);
    let mut a = Vec::new();
    let mut b = Vec::new();
    let mut exact = 0i128;
    let mut magnitudes = 0.0;
    for i in 0..LEN {
        let exponent =
            if i < LEN / 2 { rng.random_range(0..=6) } else { 6 - 7 * (i - LEN / 2) / (LEN / 2) };
        let mut random = || {
            rng.random_range(0.25..1.0)
                * if rng.random() { 1.0 } else { -1.0 }
                * f64::from(1 << exponent)
        };
        let x = on_grid(if ones { 1.0 } else { random() });
        let goal = random() * if ones { f64::from(1 << exponent) } else { 1.0 };
        let y = on_grid(if i < LEN / 2 {
            goal
        } else {
            (goal - exact as f64 * UNIT * UNIT) / f64::from(x.0)
        });
        exact += x.1 * y.1;
        magnitudes += f64::from(x.0 * y.0).abs();
        a.push(x.0);
        b.push(y.0);
    }
    // Shuffled, or the running sum would stay small.
    for i in 0..LEN {
        let j = rng.random_range(i..LEN);
        a.swap(i, j);
        b.swap(i, j);
    }
    let exact = exact as f64 * UNIT * UNIT;
    (a, b, exact, 2.0 * magnitudes / exact.abs())
}

#[test]
fn ill_conditioned_sums_and_dots_meet_the_bounds_and_plain_f32_does_not() {
    for ones in [false, true] {
        let mut plain_failures = 0;
        for seed in 0..40 {
            let (a, b, exact, condition) = ill_conditioned(seed, ones);
            assert!((1e6..1e9).contains(&condition), "{condition:e}");
            let meets_bounds = |target, method| {
                let a = Stream::from(&a[..]);
                let b = Stream::from(&b[..]);
                let got =
                    if ones { sum(target, b, method) } else { dot(target, a, b, method).unwrap() }
                        as f32;
                let error = (f64::from(got) - exact).abs();
                let ulps = got.to_bits().abs_diff((exact as f32).to_bits());
                error < 3e-7 && error / f64::from(got.abs()).max(1e-6) < 8e-6 && ulps < 250
            };
            for target in targets() {
                assert!(meets_bounds(target, Accumulation::F64), "{target}, seed {seed}");
                assert!(meets_bounds(target, Accumulation::Compensated), "{target}, seed {seed}");
            }
            plain_failures += usize::from(!meets_bounds(Target::default(), Accumulation::F32));
        }
        assert!(plain_failures >= 38, "{plain_failures}");
    }
}
