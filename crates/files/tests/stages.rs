//! The stages of a request. What each request does is tested through the command.

use std::ops::ControlFlow;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};

use packmat_files::tensor::{BitsPerWeight, Codec, DType, Entry, Progress, Store, Tensor, Trellis};
use packmat_files::{Average, Diff, DiffStatus, ErrorKind, Pack, Source, Unpack, Verify};

const SHAPE: [usize; 2] = [64, 128];

fn packing(amplitude: f32, output: &Path) -> Pack {
    let values = Vec::from_iter((0..SHAPE[0] * SHAPE[1]).map(|at| amplitude * (at as f32).sin()));
    let weights = Entry::new("up.weight", Tensor::from_values(SHAPE, values).unwrap());
    let mut pack = Pack::of(Source::Tensors(Store::default().with_entries([weights]).unwrap()));
    pack.output = Some(output.into());
    pack.codec = Some(Codec::F32.into());
    pack
}

#[test]
fn every_request_does_its_work() {
    let folder = tempfile::tempdir().unwrap();
    let [one, three, five, mean, restored] =
        ["1.sbs", "3.sbs", "5.sbs", "mean.gguf", "mean.safetensors"]
            .map(|name| folder.path().join(name));
    for (amplitude, path) in [(1.0, &one), (3.0, &three), (5.0, &five)] {
        let summary = packing(amplitude, path).prepare().unwrap().finish().unwrap().report;
        assert_eq!(summary.tensors[0].codec, DType::F32);
        assert_eq!(summary.file_bytes, path.metadata().unwrap().len());
    }
    Average::new([&one, &five], &mean).prepare().unwrap().finish().unwrap();
    Unpack::new(&mean, &restored).prepare().unwrap().finish().unwrap();
    assert_eq!(Verify::new(&restored).prepare().unwrap().finish().unwrap().report.tensor_count, 1);

    let against = |other| Diff::new(other, &restored).prepare().unwrap().finish().unwrap().report;
    assert!(against(&three).tensors[0].distortion.unwrap().max_error() < 1e-6);
    assert_eq!(against(&one).tensors[0].status, DiffStatus::ValuesDiffer);
}

#[test]
fn an_output_appears_only_when_it_is_committed() {
    let folder = tempfile::tempdir().unwrap();
    let output = folder.path().join("model.sbs");
    let stage = || packing(1.0, &output).prepare().unwrap().run(&()).unwrap();
    drop(stage());
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);
    let staged = stage();
    assert!(!output.exists());
    staged.commit().unwrap();
    assert!(output.exists());
}

#[test]
fn progress_adds_up_and_can_stop_the_work() {
    /// It stops at its limit.
    struct Counter(AtomicU64, u64);
    impl Progress for Counter {
        fn advance(&self, values: u64) -> ControlFlow<()> {
            let so_far = self.0.fetch_add(values, Ordering::Relaxed) + values;
            if so_far < self.1 { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        }
    }
    let folder = tempfile::tempdir().unwrap();
    let output = folder.path().join("model.sbs");
    let model =
        Path::new(env!("CARGO_MANIFEST_DIR")).join("../formats/tests/data/gguf/models/qwen2");
    let mut calibrating = Pack::new(model, &output);
    calibrating.codec = Some(Trellis::Tcq4.into());
    for pack in [packing(1.0, &output), calibrating] {
        let run = |limit: u64| {
            let counter = Counter(0.into(), limit);
            (pack.clone().prepare().unwrap().run(&counter).map(drop), counter.0.into_inner())
        };
        let total = pack.clone().prepare().unwrap().value_count();
        let (outcome, counted) = run(u64::MAX);
        assert!(outcome.is_ok() && counted == total, "{counted} of {total}");
        for limit in [0, total / 2] {
            assert!(matches!(run(limit).0.unwrap_err().kind(), ErrorKind::Interrupted));
            assert_eq!(folder.path().read_dir().unwrap().count(), 0);
        }
    }
}

#[test]
fn notes_and_errors_name_the_fields() {
    let folder = tempfile::tempdir().unwrap();
    let mut pack = packing(1.0, &folder.path().join("model.sbs"));
    pack.codec = Some(Trellis::Tcq2.into());
    let finished = pack.clone().prepare().unwrap().finish().unwrap();
    assert!(
        finished.notes.iter().any(|note| note.contains("`calibration`")),
        "{:?}",
        finished.notes
    );

    pack.bits = Some(BitsPerWeight::new(3.0).unwrap());
    let error = pack.prepare().err().unwrap();
    assert!(matches!(error.kind(), ErrorKind::WrongOptions(_)));
    assert_eq!(error.to_string(), "`codec` cannot be used with `bits`");
}
