//! Encoding with statistics of the inputs.

use packmat_codecs::feedback::Task;
use packmat_codecs::ggml::{CalibratedEncoder, GgmlMatrix};
use packmat_codecs::trellis::Columns;
use packmat_codecs::{Codec, Error, Ggml, InputStatistics, Target, Trellis};

use crate::trellis::Coded;

const ROWS: usize = 9;
/// Long enough for both stages of the transform and for distant feedback, and with padding.
const COLS: usize = 200;

/// Nearly Gaussian values, made from integers so that they are the same on every machine.
fn values(len: usize, seed: u64) -> Vec<f32> {
    let mut state = seed;
    let mut next = || {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (state >> 54) as f32 / 1024.0 - 0.5
    };
    (0..len).map(|_| (next() + next() + next()) / 16.0).collect()
}

/// Those of inputs that resemble their neighbours, and of which a few are far larger than the rest.
fn moments(cols: usize) -> Vec<f32> {
    let size = |col: usize| if col % 83 == 7 { 100.0 } else { 1.0 + (col % 5) as f32 / 4.0 };
    let likeness = |distance: usize| 1.0 - distance.min(100) as f32 / 100.0;
    let term = |i: usize, j: usize| size(i) * size(j) * likeness(i.abs_diff(j));
    (0..cols * cols).map(|index| term(index / cols, index % cols)).collect()
}

/// The sum of `e·S·eᵀ` over the rows' errors `e`.
fn output_error(weights: &[f32], decoded: &[f32], moments: &[f32]) -> f64 {
    let cols = moments.len().isqrt();
    let errors = Vec::from_iter(weights.iter().zip(decoded).map(|(&a, &b)| f64::from(a - b)));
    let of_row = |errors: &[f64]| -> f64 {
        let dot = |row: &[f32]| row.iter().zip(errors).map(|(&s, e)| f64::from(s) * e).sum::<f64>();
        moments.chunks(cols).zip(errors).map(|(row, error)| dot(row) * error).sum()
    };
    errors.chunks(cols).map(of_row).sum()
}

/// The blocks and their values. The moments may be a matrix, or only its diagonal.
fn in_blocks(
    codec: Ggml,
    target: Target,
    weights: &[f32],
    cols: usize,
    moments: Option<&[f32]>,
) -> (Vec<u8>, Vec<f32>) {
    let mut bytes = vec![0; codec.bytes_for(weights.len())];
    if let Some(moments) = moments.filter(|moments| moments.len() > cols) {
        let run = |tasks: Vec<Task<'_>>| {
            tasks.into_iter().for_each(Task::run);
            Ok::<(), Error>(())
        };
        CalibratedEncoder::new(codec, target, moments, cols, run)
            .unwrap()
            .encode(target, weights, &mut bytes)
            .unwrap();
    } else {
        let statistics =
            moments.map(|squares| InputStatistics::from_mean_squares(squares).unwrap());
        codec.encode(target, statistics.as_ref(), weights, &mut bytes).unwrap();
    }
    let mut decoded = vec![0.0; weights.len()];
    GgmlMatrix::new(codec, &bytes, [weights.len() / cols, cols], 1.0)
        .unwrap()
        .decode(target, 0, &mut decoded)
        .unwrap();
    (bytes, decoded)
}

fn fingerprint(bytes: &[u8]) -> u64 {
    bytes.iter().fold(0, |sum: u64, &byte| sum.wrapping_mul(1_000_003).wrapping_add(byte.into()))
}

#[test]
fn correlations_lower_the_error_of_the_outputs() {
    let weights = values(ROWS * COLS, 1);
    let full = moments(COLS);
    let mut diagonal = vec![0.0; full.len()];
    (0..full.len()).step_by(COLS + 1).for_each(|index| diagonal[index] = full[index]);
    let [without, with_diagonal, with_all] =
        [None, Some(&diagonal[..]), Some(&full[..])].map(|known| {
            let coded =
                Coded::new(Target::default(), Trellis::Tcq3, &weights, COLS, known).unwrap();
            output_error(&weights, &coded.decoded(), &full)
        });
    assert!(with_diagonal < without / 10.0, "{with_diagonal} against {without}");
    assert!(with_all < with_diagonal / 3.0, "{with_all} against {with_diagonal}");
}

#[test]
fn every_target_writes_the_same_bytes() {
    /// One run sees only the targets of one architecture, so these tie them all together. A change
    /// to an encoder may change them.
    const FINGERPRINTS: [u64; 5] = [
        11230444247568706659,
        1493176641210310496,
        2994496992916559442,
        3421807558685887794,
        13626891525737073537,
    ];
    let weights = values(ROWS * COLS, 2);
    let moments = moments(COLS);
    for target in Target::supported() {
        let trellis = |codec, moments| Coded::new(target, codec, &weights, COLS, moments).unwrap();
        let statistics = InputStatistics::from_second_moments(target, &moments, COLS).unwrap();
        let mut nuq = vec![0; Codec::Nuq.stream_bytes(weights.len())];
        statistics.encode_nuq(target, &weights, 1.0, &mut nuq).unwrap();
        let fingerprints = [
            trellis(Trellis::Tcq2, None).bytes,
            trellis(Trellis::Tcq3, Some(&moments[..])).bytes,
            trellis(Trellis::Tcq4, None).bytes,
            trellis(Trellis::Tcq5, Some(&moments[..])).bytes,
            nuq,
        ]
        .map(|bytes| fingerprint(&bytes));
        assert_eq!(fingerprints, FINGERPRINTS, "{target}");
    }
}

#[test]
fn feedback_helps_ggmls_types_and_every_target_writes_the_same_blocks() {
    const FINGERPRINT: u64 = 3111265945208402476;
    const COLS: usize = 256;
    let weights = values(3 * COLS, 4);
    let moments = moments(COLS);
    let mean_squares: Vec<f32> = moments.iter().copied().step_by(COLS + 1).collect();
    for target in Target::supported() {
        let mut all_bytes = Vec::new();
        for &codec in Ggml::WRITTEN {
            let [without, with_diagonal, with_all] =
                [None, Some(&mean_squares[..]), Some(&moments[..])].map(|known| {
                    let (bytes, decoded) = in_blocks(codec, target, &weights, COLS, known);
                    all_bytes.extend(bytes);
                    output_error(&weights, &decoded, &moments)
                });
            assert!(
                with_all < without.min(with_diagonal) / 2.0,
                "{codec}: {without}, {with_diagonal}, {with_all}"
            );
        }
        assert_eq!(fingerprint(&all_bytes), FINGERPRINT, "{target}");
    }
}

#[test]
fn statistics_that_no_inputs_could_have_are_refused() {
    let weights = values(ROWS * COLS, 3);
    for (index, bad) in [(0, -1.0), (0, f32::INFINITY), (COLS, f32::NAN), (COLS, 1e6)] {
        let mut moments = moments(COLS);
        moments[index] = bad;
        moments[index / COLS] = bad;
        let outcome = Coded::new(Target::default(), Trellis::Tcq4, &weights, COLS, Some(&moments));
        assert!(matches!(outcome, Err(Error::Statistics)), "{bad}");
    }
}

#[test]
fn a_massive_activation_leaves_the_other_tokens_no_worse_off() {
    const COLS: usize = 256;
    let target = Target::default();
    let weights = values(16 * COLS, 5);
    let mut ordinary = vec![0.0; COLS * COLS];
    ordinary.iter_mut().step_by(COLS + 1).for_each(|square| *square = 1.0);
    // One token in 512 has 100,000 in one column.
    let mut token = Vec::from_iter(values(COLS, 6).iter().map(|value| 32.0 * value));
    token[7] = 1e5;
    let with_token =
        |(index, moment): (usize, &f32)| moment + token[index / COLS] * token[index % COLS] / 512.0;
    let seen = Vec::from_iter(ordinary.iter().enumerate().map(with_token));
    for &codec in Ggml::WRITTEN {
        let [without, with] = [None, Some(&seen[..])].map(|known| {
            let (_, decoded) = in_blocks(codec, target, &weights, COLS, known);
            output_error(&weights, &decoded, &ordinary).sqrt()
        });
        assert!(with < 1.1 * without, "{codec}: {with} against {without}");
    }

    // Beside these, the other tokens lie below the rounding errors of the statistics.
    token.iter_mut().step_by(31).for_each(|value| *value *= 1e9);
    let seen = (0..COLS * COLS).map(|at| ordinary[at] + token[at / COLS] * token[at % COLS]);
    assert!(InputStatistics::from_second_moments(target, &Vec::from_iter(seen), COLS).is_ok());
}

#[test]
fn the_feedback_of_a_diagonal_is_nearly_as_good_as_that_of_a_whole_matrix_of_it() {
    // One stage of the transform, quarters of whole blocks, a chain, and a chain that is cut.
    for cols in [100, 512, 576, 2112] {
        let target = Target::default();
        let weights = values(16 * cols, 7);
        let squares = Vec::from_iter(values(cols, 8).iter().map(|value| (60.0 * value).exp2()));
        let mut moments = vec![0.0; cols * cols];
        moments.iter_mut().step_by(cols + 1).zip(&squares).for_each(|(to, &square)| *to = square);
        let error = |coded: Coded| output_error(&weights, &coded.decoded(), &moments);
        let whole =
            error(Coded::new(target, Trellis::Tcq3, &weights, cols, Some(&moments)).unwrap());
        let [sparse, none] = [true, false].map(|has_feedback| {
            let factorise = |columns: &Columns| {
                Ok(has_feedback.then(|| columns.factorisation_of_diagonal(target)))
            };
            error(
                Coded::with(target, Trellis::Tcq3, &weights, cols, Some(&squares), factorise)
                    .unwrap(),
            )
        });
        assert!(sparse < 1.04 * whole && sparse < 0.97 * none, "{cols}: {sparse}, {whole}, {none}");
    }
}
