//! Tensors that their type would harm get a wider one.

use packmat_tensor::{DType, Entry};
use rand::{Rng, SeedableRng, rngs::SmallRng};

use crate::{Desk, entry};

const COLS: usize = 1024;

/// Nearly Gaussian weights of the usual size, each changed by `change(row, col, weight)`.
fn matrix(
    name: &str,
    [rows, cols]: [usize; 2],
    change: impl Fn(usize, usize, f32) -> f32,
) -> Entry {
    let mut random = SmallRng::seed_from_u64(1);
    let mut weight = || (0..12).map(|_| random.random::<f32>() - 0.5).sum::<f32>() * 0.02;
    entry(
        name,
        &[rows, cols],
        (0..rows * cols).map(|at| change(at / cols, at % cols, weight())).collect(),
    )
}

/// The type that `weights` get, and the relative error of those at the places that `count`.
fn packed(weights: &Entry, flags: &str, counts: impl Fn(usize, usize) -> bool) -> (String, f64) {
    let desk = Desk::new();
    desk.save("in", [weights.clone()]);
    let report = desk.json(&format!("pack in {flags}"));
    let [_, cols] = weights.shape().rows_and_cols();
    let back = desk.floats(report["output"].as_str().unwrap());
    let [mut noise, mut signal] = [0.0; 2];
    for (at, (weight, back)) in weights.to_f32().unwrap().into_iter().zip(back).enumerate() {
        if counts(at / cols, at % cols) {
            noise += f64::from(weight - back).powi(2);
            signal += f64::from(weight).powi(2);
        }
    }
    (report["tensors"][0]["codec"].as_str().unwrap().into(), (noise / signal).sqrt())
}

#[track_caller]
fn check(weights: &Entry, counts: impl Fn(usize, usize) -> bool, cases: &[(&str, &str, f64)]) {
    for &(flags, codec, most_error) in cases {
        let (found, error) = packed(weights, flags, &counts);
        assert!(found == codec && error < most_error, "{flags}: {found}, with the error {error}");
    }
}

#[test]
fn a_large_column_leaves_the_others_their_usual_error() {
    let weights = matrix("w", [128, COLS], |_, col, x| if col == 5 { 3000.0 * x } else { x });
    check(
        &weights,
        |_, col| col != 5,
        &[
            ("-o m.sbs", "f16", 1e-3),
            ("-o m.gguf", "f16", 1e-3),
            ("-o m.gguf --codec q4_0", "f16", 1e-3),
            ("-o m.sbs --codec q4_k", "sfp", 0.06),
            ("-o m.sbs --codec tcq4", "tcq4", 0.09),
            ("-o m.sbs --codec nuq", "sfp", 0.06),
        ],
    );
    let (codec, error) = packed(&weights, "-o m.sbs --tensor w=i8", |_, col| col != 5);
    assert!(codec == "i8" && error > 0.2, "{codec}: {error}");
}

#[test]
fn one_large_weight_does_not_ruin_its_row() {
    let spiky = |cols| {
        matrix("w", [300, cols], |row, col, x| if (row, col) == (201, 3) { 60.0 } else { x })
    };
    check(
        &spiky(COLS),
        |row, col| row == 201 && col != 3,
        &[
            ("-o m.sbs", "f16", 1e-3),
            ("-o m.gguf --codec q4_0", "q5_1", 0.16),
            ("-o m.sbs --codec tcq4", "tcq4", 0.09),
            ("-o m.sbs --bits 3.3", "tcq3", 0.17),
        ],
    );
    // The weight shares its group with the end of the row before.
    check(&spiky(576), |row, _| row == 200, &[("-o m.sbs", "f16", 1e-3)]);
}

#[test]
fn a_small_mix_holds_a_large_weights_row_only_to_its_own_standard() {
    let weights =
        matrix("w", [64, 4096], |row, col, x| if (row, col) == (41, 3) { 40.0 } else { x });
    let its_row = |row, col| row == 41 && col != 3;
    let [(wide, _), (narrow, error)] = ["--codec q4_k", "--bits 3"]
        .map(|option| packed(&weights, &format!("-o m.gguf {option}"), its_row));
    assert!(wide == "q4_0" && narrow.contains("q2") && error < 0.5, "{wide}, {narrow}: {error}");
}

#[test]
fn more_large_weights_than_a_trellis_codec_can_keep_take_another_type() {
    let weights = matrix("w", [128, COLS], |row, col, x| if col == 7 * row { 60.0 } else { x });
    check(&weights, |row, col| col != 7 * row, &[("-o m.sbs --codec tcq4", "nuq", 0.12)]);
    let desk = Desk::new();
    desk.save("in", [weights, matrix("plain", [128, COLS], |_, _, x| x)]);
    let report = desk.json("pack in --dry-run --bits 4");
    assert!(report["bits_per_weight"].as_f64().unwrap() <= 4.0, "{report}");
}

#[test]
fn tiny_and_huge_weights_are_held() {
    let all = |_, _| true;
    let tiny = matrix("w", [64, 256], |_, _, x| 5e-6 * x);
    check(
        &tiny,
        all,
        &[
            ("-o m.gguf", "bf16", 3e-3),
            ("-o m.gguf --codec q4_k", "bf16", 3e-3),
            ("-o m.sbs --codec f16", "bf16", 3e-3),
            ("-o m.sbs", "i8", 0.01),
        ],
    );
    let desk = Desk::new();
    desk.save("in", [tiny]);
    desk.run("pack in -o m.gguf");
    desk.run("unpack m.gguf -o back");
    assert_eq!(desk.open("back").entries()[0].dtype(), DType::F32);

    let huge = matrix("w", [64, 256], |_, _, x| 1e12 * x);
    check(&huge, all, &[("-o m.gguf", "bf16", 3e-3), ("-o m.sbs --codec f16", "bf16", 3e-3)]);
    let wide = matrix("w", [64, 256], |_, _, x| 70.0 * x);
    check(&wide, all, &[("-o m.sbs --prune w=1 --codec fixed16:0", "fixed16:3", 1e-3)]);
}

#[test]
fn a_faint_part_of_a_tensor_is_held() {
    let faint_rows = matrix("w", [512, 256], |row, _, x| if row < 64 { 5e-6 * x } else { x });
    check(&faint_rows, |row, _| row < 64, &[("-o m.gguf", "bf16", 3e-3), ("-o m.sbs", "i8", 0.01)]);

    let is_faint_expert = |row: usize, _| row / 16 == 37;
    let rows = matrix(
        "w",
        [128 * 16, 256],
        |row, col, x| {
            if is_faint_expert(row, col) { 5e-6 * x } else { x }
        },
    );
    let stack = entry("w", &[128, 16, 256], rows.to_f32().unwrap());
    check(&stack, is_faint_expert, &[("-o m.gguf", "bf16", 3e-3), ("-o m.sbs", "i8", 0.01)]);

    let half_huge = matrix("w", [128, COLS], |_, col, x| if col % 2 == 0 { 3000.0 * x } else { x });
    check(
        &half_huge,
        |_, col| col % 2 == 1,
        &[("-o m.sbs", "f16", 1e-3), ("-o m.sbs --codec tcq4", "sfp", 0.1)],
    );
}

#[test]
fn unused_channels_and_loud_rows_are_no_harm() {
    let unused = matrix(
        "w",
        [128, COLS],
        |row, col, x| if row % 3 == 0 || col % 2 == 0 { 1e-20 * x } else { x },
    );
    let loud = matrix("w", [128, COLS], |row, _, x| if row == 9 { 3000.0 * x } else { x });
    for weights in [unused, loud] {
        check(
            &weights,
            |row, _| row != 9,
            &[("-o m.sbs", "i8", 0.01), ("-o m.gguf --codec q4_0", "q4_0", 0.1)],
        );
    }
}

#[test]
fn the_quiet_columns_of_an_embedding_keep_their_variation() {
    let table = |name| {
        matrix(name, [512, 256], |_, col, x| if col == 7 { x / 20.0 - 0.3 } else { 5.0 * x })
    };
    // The column's values are 300 times its variation.
    let most_error = 0.1 / 300.0;
    check(
        &table("wte.weight"),
        |_, col| col == 7,
        &[
            ("-o m.sbs", "f16", most_error),
            ("-o m.gguf --codec q4_k", "f16", most_error),
            ("-o m.sbs --codec bf16", "f16", most_error),
            ("-o m.sbs --codec tcq4", "tcq5", most_error),
        ],
    );
    check(&table("tok_emb.weight"), |_, col| col == 7, &[("-o m.sbs", "f16", most_error)]);
    check(&table("up.weight"), |_, _| true, &[("-o m.sbs", "i8", 0.01)]);

    let desk = Desk::new();
    desk.save("in", [table("wte.weight")]);
    desk.notes_all("pack in --dry-run", &["f16 for \"wte.weight\"", "hardly vary"]);
    assert_eq!(desk.json("pack in --dry-run")["tensors"][0]["widened_from"], "i8");
}
