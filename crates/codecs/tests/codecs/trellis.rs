//! The trellis codecs, against their specification and against brute force.

use half::{bf16, f16};
use packmat_codecs::feedback::{Cholesky, Factorisation, Task};
use packmat_codecs::trellis::{BandEncoder, Columns, Survey, TrellisGeometry, TrellisMatrix};
use packmat_codecs::{Error, Target, Trellis};
use rand::{Rng, SeedableRng, rngs::SmallRng};

use crate::plain_trellis::{Parts, hadamard, is_negated_after, sorted_levels};
use crate::{bits, gaussian, squared_error};

#[derive(PartialEq)]
pub(crate) struct Coded {
    pub(crate) geometry: TrellisGeometry,
    pub(crate) bytes: Vec<u8>,
}

impl Coded {
    /// `moments` is the mean of `x·xᵀ`.
    pub(crate) fn new(
        target: Target,
        codec: Trellis,
        weights: &[f32],
        cols: usize,
        moments: Option<&[f32]>,
    ) -> Result<Self, Error> {
        let diagonal = moments.map(|all| Vec::from_iter(all.iter().copied().step_by(cols + 1)));
        let factorise = |columns: &Columns| {
            let Some(moments) = moments else { return Ok(None) };
            let read = |row: usize, out: &mut [f32]| {
                out.copy_from_slice(&moments[row * cols..][..cols]);
                Ok::<_, Error>(())
            };
            columns.factorisation(target, read).map(Some)
        };
        Self::with(target, codec, weights, cols, diagonal.as_deref(), factorise)
    }

    pub(crate) fn with(
        target: Target,
        codec: Trellis,
        weights: &[f32],
        cols: usize,
        mean_squares: Option<&[f32]>,
        factorise: impl FnOnce(&Columns) -> Result<Option<Factorisation>, Error>,
    ) -> Result<Self, Error> {
        let mut survey = Survey::new(cols);
        survey.add_rows(weights)?;
        let columns = Columns::new(&survey, mean_squares)?;
        // Backwards, since the tasks of a stage may run in any order.
        let run = |tasks: Vec<Task<'_>>| {
            tasks.into_iter().rev().for_each(Task::run);
            Ok::<_, Error>(())
        };
        let feedback =
            factorise(&columns)?.map(|factorisation| factorisation.finish(run)).transpose()?;
        let feedback = feedback.map(Cholesky::into_feedback);
        let encoder = BandEncoder { codec, columns: &columns, feedback: feedback.as_ref() };
        let mut numbers = Vec::new();
        let mut row_data = Vec::new();
        for rows in weights.chunks(BandEncoder::BAND_ROWS * cols) {
            let band = encoder.encode(target, rows);
            numbers.extend(band.numbers);
            row_data.extend(band.row_data);
        }
        let geometry = columns.geometry(codec, weights.len() / cols);
        Ok(Self { geometry, bytes: [numbers, row_data, columns.to_bytes()].concat() })
    }

    fn plain(codec: Trellis, weights: &[f32], cols: usize) -> Self {
        Self::new(Target::default(), codec, weights, cols, None).unwrap()
    }

    /// Any numbers, with scales of either sign, and three kept columns.
    fn random(codec: Trellis, rows: usize, cols: usize) -> Self {
        let mut rng = SmallRng::seed_from_u64(cols as u64);
        let bundles = rows.div_ceil(16);
        let padded_cols = cols.next_multiple_of(64);
        let kept = [0, cols / 2, cols - 1];
        let mut bytes: Vec<u8> =
            (0..bundles * 2 * padded_cols * codec.bits()).map(|_| rng.random()).collect();
        let mut real = || rng.random_range(-2.0..2.0);
        for _ in 0..bundles {
            bytes.extend((0..16).flat_map(|_| bf16::from_f32(real() / 512.0).to_le_bytes()));
            bytes.extend((0..16 * kept.len()).flat_map(|_| f16::from_f32(real()).to_le_bytes()));
        }
        bytes.extend((0..padded_cols).flat_map(|_| bf16::from_f32(real()).to_le_bytes()));
        for col in kept {
            bytes.extend([(col as u32).to_le_bytes(), real().to_le_bytes()].concat());
        }
        Self { geometry: TrellisGeometry { codec, rows, cols, kept: kept.len() }, bytes }
    }

    fn matrix(&self) -> TrellisMatrix<'_> {
        TrellisMatrix::new(self.geometry, &self.bytes).unwrap()
    }

    pub(crate) fn decoded(&self) -> Vec<f32> {
        let mut weights = vec![f32::NAN; self.geometry.rows * self.geometry.cols];
        self.matrix().decode(Target::default(), 0, &mut weights).unwrap();
        weights
    }
}

fn snr(original: &[f32], decoded: &[f32]) -> f64 {
    let signal: f64 = original.iter().map(|&x| f64::from(x).powi(2)).sum();
    10.0 * (signal / squared_error(original, decoded)).log10()
}

#[test]
fn any_numbers_decode_as_the_manual_says_on_any_range() {
    for &codec in Trellis::ALL {
        for (rows, cols) in [(35, 5), (2, 192), (3, 193), (17, 321)] {
            let coded = Coded::random(codec, rows, cols);
            let parts = Parts::new(coded.geometry, &coded.bytes);
            let all = coded.decoded();
            for (row, decoded) in all.chunks(cols).enumerate() {
                for (&decoded, plain) in decoded.iter().zip(parts.weights(row)) {
                    let error = (f64::from(decoded) - plain).abs();
                    assert!(error < 2e-6, "{:?}, row {row}: {error:e}", coded.geometry);
                }
            }
            for target in Target::supported() {
                for range in [0..all.len(), 3..4, cols - 1..cols + 1, all.len() - 7..all.len()] {
                    let mut part = vec![f32::NAN; range.len()];
                    coded.matrix().decode(target, range.start, &mut part).unwrap();
                    assert_eq!(bits(&part), bits(&all[range]), "{codec} on {target}");
                }
            }
        }
    }
}

/// The least squared error that any sequence can have, once it has begun with `numbers`.
///
/// Later levels depend only on whether a number is odd. So this tries both kinds at every step,
/// each at the cost of its nearest level, which `costs[step][is_negated][kind]` holds.
fn least_error(costs: &[[[f64; 2]; 2]], numbers: &mut Vec<usize>) -> f64 {
    let Some(step) = costs.get(numbers.len()) else { return 0.0 };
    let [even, odd] = [0, 1].map(|kind| {
        let cost = step[usize::from(is_negated_after(numbers))][kind];
        numbers.push(kind);
        let rest = least_error(costs, numbers);
        numbers.pop();
        cost + rest
    });
    even.min(odd)
}

#[test]
fn the_search_finds_the_best_of_all_sequences() {
    let weights = gaussian(17 * 64, 0.02);
    for &codec in Trellis::ALL {
        let coded = Coded::plain(codec, &weights, 64);
        let parts = Parts::new(coded.geometry, &coded.bytes);
        let sorted = sorted_levels(codec.bits());
        let nearest = |wanted: f64, sign: f64, kind: usize| {
            let levels = sorted.iter().skip(2 * kind).step_by(4);
            levels.map(|level| (sign * level - wanted).powi(2)).fold(f64::INFINITY, f64::min)
        };
        for (row, sequence) in [(0, 0), (5, 1), (10, 2), (16, 3)] {
            let scale = |col| 64.0 * parts.row_scale(row) * parts.column_scale(col);
            let scaled = (0..64).map(|col| f64::from(weights[64 * row + col]) / scale(col));
            let wanted = &hadamard(&Vec::from_iter(scaled))[16 * sequence..][..16];
            let costs = wanted.iter().map(|&wanted| {
                [1.0, -1.0].map(|sign| [0, 1].map(|kind| nearest(wanted, sign, kind)))
            });
            let least = least_error(&Vec::from_iter(costs), &mut Vec::new());

            let chosen = &parts.levels(row)[16 * sequence..];
            let error: f64 = wanted.iter().zip(chosen).map(|(a, b)| (a - b).powi(2)).sum();
            assert!((error / least - 1.0).abs() < 1e-4, "{codec}, row {row}: {error}, not {least}");
        }
    }
}

#[test]
fn gaussian_weights_lose_what_the_manual_says() {
    let weights = gaussian(32 * 512, 0.02);
    for (&codec, documented) in Trellis::ALL.iter().zip([10.5, 16.1, 21.9, 27.7]) {
        let measured = snr(&weights, &Coded::plain(codec, &weights, 512).decoded());
        assert!((measured - documented).abs() < 0.25, "{codec}: {measured} dB");
    }
}

#[test]
fn any_shape_size_and_pattern_is_held() {
    let with_row = |mut weights: Vec<f32>, value: f32| {
        weights[..100].fill(value);
        weights
    };
    let cases = [
        (1, gaussian(70, 1.0)),
        (3, gaussian(3, 1.0)),
        (65, gaussian(65 * 65, 1.0)),
        (257, gaussian(2 * 257, 1.0)),
        (100, gaussian(500, 1e29)),
        (100, gaussian(500, 1e-30)),
        (100, with_row(gaussian(500, 1.0), 1e4)),
        (128, vec![0.5; 512]),
    ];
    for (cols, weights) in cases {
        let measured = snr(&weights, &Coded::plain(Trellis::Tcq4, &weights, cols).decoded());
        assert!(measured > 19.0, "{cols} columns from {} on: {measured} dB", weights[0]);
    }
}

#[test]
fn rows_and_columns_of_zeros_stay_zeros() {
    let is_zero = |index: usize| index / 100 == 2 || index % 100 == 7 || index % 100 >= 64;
    let mut weights = gaussian(500, 1.0);
    (0..500).filter(|&index| is_zero(index)).for_each(|index| weights[index] = 0.0);
    let decoded = Coded::plain(Trellis::Tcq3, &weights, 100).decoded();
    assert!((0..500).all(|index| (decoded[index] == 0.0) == is_zero(index)));
    assert_eq!(Coded::plain(Trellis::Tcq3, &[0.0; 130], 65).decoded(), [0.0; 130]);
}

#[test]
fn a_column_that_would_drown_the_others_is_kept() {
    let ordinary = gaussian(64 * 128, 1.0);
    let mut weights = ordinary.clone();
    weights.iter_mut().skip(9).step_by(128).for_each(|weight| *weight *= 50.0);
    let coded = Coded::plain(Trellis::Tcq4, &weights, 128);
    assert_eq!(Vec::from_iter(coded.matrix().kept_columns().map(|(col, _)| col)), [9]);
    let alone = Coded::plain(Trellis::Tcq4, &ordinary, 128).decoded();
    let ratio = squared_error(&weights, &coded.decoded()) / squared_error(&ordinary, &alone);
    assert!(ratio < 1.2, "{ratio}");
}

#[test]
fn weights_that_cannot_be_held_are_named() {
    for (bad, text) in [(f32::NAN, "NaN"), (f32::NEG_INFINITY, "-inf"), (2e30, "2e30")] {
        let mut survey = Survey::new(3);
        survey.add_rows(&[1.0; 6]).unwrap();
        let message = survey.add_rows(&[1.0, bad, 1.0]).unwrap_err().to_string();
        assert!(message.contains(text) && message.contains(" 7"), "{message}");
    }
}

#[test]
fn opening_checks_the_structure() {
    let Coded { geometry, bytes } = Coded::random(Trellis::Tcq3, 17, 100);
    for wrong in [
        TrellisGeometry { codec: Trellis::Tcq4, ..geometry },
        TrellisGeometry { rows: 16, ..geometry },
        TrellisGeometry { kept: 2, ..geometry },
        TrellisGeometry { rows: usize::MAX, cols: usize::MAX, kept: usize::MAX, ..geometry },
    ] {
        assert!(matches!(TrellisMatrix::new(wrong, &bytes), Err(Error::TrellisSize { .. })));
    }
    // The last kept column is 99, and the one before it 50.
    for col in [50, 49, 100, u32::MAX] {
        let mut bytes = bytes.clone();
        let at = bytes.len() - 8;
        bytes[at..][..4].copy_from_slice(&col.to_le_bytes());
        assert!(matches!(TrellisMatrix::new(geometry, &bytes), Err(Error::KeptColumns { .. })));
    }
    let matrix = TrellisMatrix::new(geometry, &bytes).unwrap();
    for start in [1699, usize::MAX] {
        let outcome = matrix.decode(Target::default(), start, &mut [0.0; 2]);
        assert!(matches!(outcome, Err(Error::Range { .. })));
    }
}
