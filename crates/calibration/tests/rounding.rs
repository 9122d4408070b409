//! The sums and the rounding, against plain loops in f64.

use packmat_calibration::{Detail, Drift, Fit, Fits, Moments, OutputSums, RowFeedback, round};
use packmat_tensor::{
    Codec, Encoding, Entry, Ggml, PackOptions, Store, Tensor, Trellis, plan_sbs, write_sbs,
};
use rand::{Rng, SeedableRng, rngs::SmallRng};

const ROWS: usize = 80;
const TOKENS: usize = 3000;

fn noise(len: usize, seed: u64) -> Vec<f32> {
    let mut rng = SmallRng::seed_from_u64(seed);
    (0..len).map(|_| (0..3).map(|_| rng.random_range(-1.0..1.0)).sum()).collect()
}

fn dot(a: &[f32], b: &[f32]) -> f64 {
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum()
}

/// `a·bᵀ`.
fn times(a: &[f32], b: &[f32], cols: usize) -> Vec<f32> {
    a.chunks(cols).flat_map(|a| b.chunks(cols).map(move |b| dot(a, b) as f32)).collect()
}

fn minus(a: &[f32], b: &[f32]) -> Vec<f32> {
    a.iter().zip(b).map(|(a, b)| a - b).collect()
}

/// Vectors that lie near a space of four dimensions.
fn correlated(count: usize, len: usize, seed: u64) -> Vec<f32> {
    let shared = times(&noise(4 * count, seed), &noise(4 * len, 99), 4);
    shared
        .iter()
        .zip(noise(count * len, seed + 1))
        .map(|(shared, own)| shared + 0.3 * own)
        .collect()
}

/// Each family of codecs with a length of rows. Those of `nuq` and `i8` share their groups.
fn cases() -> [(Encoding, usize); 5] {
    [
        (Trellis::Tcq3.into(), 128),
        (Codec::Nuq.into(), 192),
        (Codec::I8.into(), 192),
        (Ggml::Q4_0.into(), 96),
        (Ggml::IQ2_XS.into(), 256),
    ]
}

/// The weights that a file gets.
fn rounded(codec: Encoding, weights: &[f32], fit: &Fit, gradients: Option<&[f32]>) -> Vec<f32> {
    let tensor = Tensor::from_values([ROWS, weights.len() / ROWS], weights.to_vec()).unwrap();
    let store = Store::default().with_entries([Entry::new("w", tensor)]).unwrap();
    let mut plan = plan_sbs(&store, &PackOptions::default().codec(codec), &()).unwrap();
    let mut encoder = plan.row_encoder("w").unwrap().unwrap();
    let across_rows = gradients.map(|gradients| {
        let mut sums = OutputSums::new(ROWS, 48);
        sums.add(gradients).unwrap();
        let moments = sums.finish(TOKENS, &[1.0; ROWS], &std::env::temp_dir()).unwrap();
        RowFeedback::new(&moments, encoder.rows_per_run(), &()).unwrap().unwrap()
    });
    round(&mut encoder, 0..ROWS, Some(fit), across_rows.as_ref(), &()).unwrap();
    let encoded = encoder.finish();
    let expected = encoded.entry().unwrap().to_f32().unwrap();
    plan.adopt([encoded]);
    let mut file = Vec::new();
    write_sbs(&plan, &mut file).unwrap();
    let values =
        Store::from_bytes(packmat_tensor::Bytes::new(file)).unwrap().entries()[0].to_f32().unwrap();
    assert!(values == expected);
    values
}

fn fit(inputs: &[f32], drifts: &[f32], drift: Drift) -> Fit {
    let mut sums = Moments::for_rounding(inputs.len() / TOKENS, drifts.len() / TOKENS);
    sums.add_with_drifts(inputs, drifts).unwrap();
    Fits::new(vec![sums], drift).unwrap().take(0, &()).unwrap()
}

#[test]
fn moments_are_the_mean_of_the_outer_products() {
    const COLS: usize = 200;
    let inputs = noise(1500 * COLS, 0);
    let column = |col| Vec::from_iter(inputs.iter().copied().skip(col).step_by(COLS));
    let columns: Vec<Vec<f32>> = (0..COLS).map(column).collect();
    let [full, diagonal] = [Detail::Full, Detail::Diagonal].map(|detail| {
        let mut moments = Moments::new(detail, COLS);
        inputs.chunks(600 * COLS).for_each(|part| moments.add(part).unwrap());
        Moments::finish([moments]).unwrap()
    });
    for (index, &moment) in full.iter().enumerate() {
        let expected = dot(&columns[index / COLS], &columns[index % COLS]) / 1500.0;
        assert!((f64::from(moment) - expected).abs() < 3e-6, "{index}");
    }
    assert!((0..COLS).all(|col| (diagonal[col] - full[col * COLS + col]).abs() < 1e-5));
}

#[test]
fn a_massive_input_counts_for_a_hundred_in_a_diagonal() {
    let mut moments = Moments::new(Detail::Diagonal, 2);
    moments.add(&[[0.0, 1e5].as_slice(), &[1.0, 0.0].repeat(199)].concat()).unwrap();
    let means = Moments::finish([moments]).unwrap();
    assert!((means[0] - 0.995).abs() < 1e-6 && (means[1] - 0.5).abs() < 1e-6, "{means:?}");
}

#[test]
fn a_matrix_makes_up_for_the_drift_of_its_inputs_or_of_its_outputs() {
    for (codec, cols) in cases() {
        let weights = noise(ROWS * cols, 1);
        // The earlier matrices have lost a half of each input, and have mixed in some of its neighbour.
        let drifted =
            |x: &[f32]| Vec::from_iter((0..x.len()).map(|at| 0.5 * x[at] + 0.2 * x[at ^ 1]));
        let [seen, unseen] = [2, 4].map(|seed| correlated(TOKENS, cols, seed));
        let of_inputs = minus(&seen, &drifted(&seen));
        let of_outputs = times(&of_inputs, &weights, cols);
        let unseen = &unseen[..100 * cols];
        let [without, by_inputs, by_outputs] = [
            (&[][..], Drift::OfInputs),
            (&of_inputs, Drift::OfInputs),
            (&of_outputs, Drift::OfOutputs),
        ]
        .map(|(drifts, drift)| {
            let held = rounded(codec, &weights, &fit(&drifted(&seen), drifts, drift), None);
            let errors =
                minus(&times(unseen, &weights, cols), &times(&drifted(unseen), &held, cols));
            dot(&errors, &errors)
        });
        assert!(
            by_inputs.max(by_outputs) < without / 4.0,
            "{codec}: {without}, {by_inputs}, {by_outputs}"
        );
    }
}

#[test]
fn rows_make_up_for_each_others_errors_on_any_number_of_threads() {
    let [seen, unseen] = [6, 8].map(|seed| correlated(TOKENS, ROWS, seed));
    for (codec, cols) in cases() {
        let weights = noise(ROWS * cols, 1);
        let fit = fit(&noise(TOKENS * cols, 3), &[], Drift::OfInputs);
        let harm = |held: &[f32]| {
            let errors = minus(&weights, held);
            let columns = Vec::from_iter(
                (0..cols).flat_map(|col| errors.iter().copied().skip(col).step_by(cols)),
            );
            let along_gradients = times(&unseen[..100 * ROWS], &columns, ROWS);
            dot(&along_gradients, &along_gradients)
        };
        let [on_one, on_three] = [1, 3].map(|threads| {
            let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
            pool.install(|| rounded(codec, &weights, &fit, Some(&seen)))
        });
        assert!(on_one == on_three, "{codec}");
        let [with, without] = [harm(&on_one), harm(&rounded(codec, &weights, &fit, None))];
        assert!(with < 0.6 * without, "{codec}: {with} against {without}");
    }
}

#[test]
fn a_rows_outputs_keep_their_size() {
    const COLS: usize = 256;
    let inputs = noise(TOKENS * COLS, 3);
    let fit = fit(&inputs, &[], Drift::OfInputs);
    let mut weights = noise(ROWS * COLS, 1);
    weights[..COLS].fill(0.0);
    // The levels alone would shrink them by several percent. The last type also has offsets.
    for codec in [Encoding::from(Trellis::Tcq2), Ggml::IQ2_XS.into(), Ggml::Q2_K.into()] {
        let held = rounded(codec, &weights, &fit, None);
        assert!(held[..COLS].iter().all(|&weight| weight == 0.0), "{codec}");
        for (weights, held) in weights.chunks(COLS).zip(held.chunks(COLS)).skip(1) {
            let [aimed, reached] = [weights, held].map(|row| times(&inputs, row, COLS));
            let slope = dot(&aimed, &reached) / dot(&aimed, &aimed);
            assert!((slope - 1.0).abs() < 0.007, "{codec}: {slope}");
        }
    }
}

#[test]
fn a_kept_column_is_not_rescaled_with_its_row() {
    const COLS: usize = 128;
    let mut weights = noise(ROWS * COLS, 1);
    weights.iter_mut().step_by(COLS).for_each(|weight| *weight += 1000.0);
    let fit = fit(&noise(TOKENS * COLS, 3), &[], Drift::OfInputs);
    let held = rounded(Trellis::Tcq2.into(), &weights, &fit, None);
    assert!(minus(&weights, &held).iter().step_by(COLS).all(|error| error.abs() < 0.5));
}

#[test]
fn bytes_make_up_for_each_others_errors() {
    const COLS: usize = 192;
    let mut weights = noise(ROWS * COLS, 1);
    weights[..2 * COLS].fill(0.0);
    let unseen = correlated(100, COLS, 4);
    let [related, unrelated] = [correlated(TOKENS, COLS, 2), noise(TOKENS * COLS, 2)].map(|seen| {
        let held = rounded(Codec::I8.into(), &weights, &fit(&seen, &[], Drift::OfInputs), None);
        assert!(held[..2 * COLS].iter().all(|&weight| weight == 0.0));
        let errors = times(&unseen, &minus(&weights, &held), COLS);
        dot(&errors, &errors)
    });
    assert!(related < unrelated / 4.0, "{related} against {unrelated}");
}
