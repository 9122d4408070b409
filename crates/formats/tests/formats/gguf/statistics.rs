//! llama.cpp's importance matrices, and statistics under either world's names.

use packmat_formats::open_calibration;
use packmat_tensor::{BitsPerWeight, Calibration, Entry, Ggml, PackOptions, Store, pack};

use super::experts::of_values;
use super::{rewritten, sample};
use crate::{assert_fails, data, packed};

fn with(calibration: Option<Calibration>) -> PackOptions {
    calibration.into_iter().fold(PackOptions::default().codec(Ggml::Q4_0), PackOptions::calibration)
}

#[test]
fn both_forms_give_the_mean_squares_for_models_in_both_worlds() {
    const GGUF_NAME: &str = "blk.1.ffn_down.weight";
    let decoded = |store: Store, name: &str| store.get(name).unwrap().to_f32().unwrap();
    let from_gguf =
        |options| decoded(rewritten(&sample("models/llama/model.gguf"), &options), GGUF_NAME);
    let expected = from_gguf(with(Some(Calibration::new(sample("imatrix/means.safetensors")))));
    assert_ne!(expected, from_gguf(with(None)));

    for name in ["imatrix.gguf", "imatrix.dat"] {
        let options = with(Some(
            open_calibration(data("gguf/imatrix").join(name), &Default::default()).unwrap(),
        ));
        let folder = sample("models/llama");
        let in_sbs = Store::from_bytes(packed(&folder, &options)).unwrap();
        assert_eq!(decoded(in_sbs, "model.layers.1.mlp.down_proj.weight"), expected, "{name}");
        assert_eq!(decoded(rewritten(&folder, &options), GGUF_NAME), expected, "{name}");
        assert_eq!(from_gguf(options), expected, "{name}");
    }
    assert_fails(
        open_calibration(data("gguf/imatrix/text.txt"), &Default::default()),
        "format is unknown",
    );
}

fn waves(name: &str, shape: &[usize]) -> Entry {
    of_values(name, shape, (0..shape.iter().product()).map(|i: usize| (i as f32).sin()).collect())
}

fn store_of(entries: impl IntoIterator<Item = Entry>) -> Store {
    Store::default().with_entries(entries).unwrap()
}

fn through_a_file(statistics: &Store) -> Calibration {
    let file = tempfile::NamedTempFile::new().unwrap();
    packmat_formats::safetensors::write(statistics, file.as_file(), &()).unwrap();
    open_calibration(file.path(), &Default::default()).unwrap()
}

#[test]
fn each_expert_has_its_own_means_and_one_that_saw_nothing_its_layers() {
    const COLS: usize = 64;
    const STACK: &str = "blk.0.ffn_up_exps.weight";
    let name = |expert: usize| format!("model.layers.0.mlp.experts.{expert}.up_proj.weight");
    let model = store_of((0..3).map(|expert| waves(&name(expert), &[16, COLS])));
    let rounded = |statistics: Store| {
        let store = Store::from_bytes(packed(&model, &with(Some(through_a_file(&statistics)))));
        Vec::from_iter(store.unwrap().entries().iter().map(|entry| entry.to_f32().unwrap()))
    };
    // The first two experts have the same energy, in other columns.
    let [first, second] = [0, 1].map(|loud| {
        Vec::from_iter((0..COLS).map(|col| if col % 8 == loud { 1024.0 } else { 1.0f32 }))
    });
    let both = Vec::from_iter(first.iter().zip(&second).map(|(a, b)| (a + b) / 2.0));
    let means = [&first, &second, &both].into_iter().enumerate();
    let expected =
        rounded(store_of(means.map(|(at, means)| of_values(&name(at), &[COLS], means.clone()))));
    assert!(expected[0] != expected[1] && expected[1] != expected[2]);

    let with_blank = [first, second, vec![0.0; COLS]].concat();
    assert_eq!(rounded(store_of([of_values(STACK, &[3 * COLS], with_blank.clone())])), expected);

    // So many tokens outweigh those that each expert is given.
    let tokens = 2f32.powi(50);
    let sums = with_blank.iter().map(|mean| mean * tokens).collect();
    let mut imatrix = store_of([
        of_values(&format!("{STACK}.in_sum2"), &[3, COLS], sums),
        of_values(&format!("{STACK}.counts"), &[3, 1], vec![tokens, tokens, 0.0]),
    ]);
    imatrix.metadata_mut().insert("general.type".into(), "imatrix".into());
    assert_eq!(rounded(imatrix), expected);
}

#[test]
fn the_most_sensitive_expert_gets_the_most_bits_under_any_name() {
    const STACK: &str = "model.layers.0.mlp.experts.up_proj.weight";
    let name = |expert| format!("model.layers.0.block_sparse_moe.experts.{expert}.w3.weight");
    let model = store_of((0..3).map(|expert| waves(&name(expert), &[64, 256])));
    let statistics = store_of([
        of_values(STACK, &[256], vec![1.0; 256]),
        of_values(&format!("{STACK}.sensitivity"), &[3], vec![1.0, 1e3, 1.0]),
    ]);
    let options = PackOptions::default()
        .bits(BitsPerWeight::new(3.8).unwrap())
        .calibration(through_a_file(&statistics));
    let report = pack(&model, std::io::sink(), &options, &()).unwrap();
    let bytes = |expert: usize| report.tensors[expert].bytes;
    assert!(report.unmeasured.is_empty() && bytes(1) > bytes(0).max(bytes(2)));
}

/// gpt-oss and Llama 4 have those, under the names that others give to `[experts, out, in]`.
#[test]
fn stacks_of_in_and_out_take_no_statistics() {
    let stacks =
        ["gate_up_proj", "down_proj"].map(|stack| format!("model.layers.0.mlp.experts.{stack}"));
    let model = store_of([
        waves(&stacks[0], &[2, 64, 128]),
        waves(&stacks[1], &[2, 64, 64]),
        waves("model.layers.0.self_attn.q_proj.weight", &[64, 64]),
    ]);
    let means = [("ffn_gate_exps", 128), ("ffn_down_exps", 128), ("attn_q", 64)]
        .map(|(module, len)| of_values(&format!("blk.0.{module}.weight"), &[len], vec![1.0; len]));
    let options = with(Some(through_a_file(&store_of(means))));
    let model = model.with_inputs_first_marked(|_| None);
    assert_eq!(pack(&model, std::io::sink(), &options, &()).unwrap().uncalibrated, stacks);
}
