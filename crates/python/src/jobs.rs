//! Packing, unpacking, comparing, verifying and averaging.

use std::mem;
use std::num::{NonZeroU64, NonZeroUsize};
use std::path::PathBuf;

use anyhow::Context;
use packmat_files::{
    Average, CalibrationChoice, Diff, Error, Interface, Job, Pack, Source, Unpack, Verify,
};
use packmat_tensor::{BitsPerWeight, Density, Target};
use pyo3::prelude::*;
use serde::Serialize;

use crate::arrays::{Given, to_store};
use crate::errors::to_python;
use crate::options::{Reading, checked, parsed};
use crate::store::Store;
use crate::threads::new_pool;
use crate::watching::{note_all, watch};

/// What every job takes.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub(crate) struct Setting<'py> {
    threads: Option<NonZeroUsize>,
    watcher: Bound<'py, PyAny>,
}

impl<'py> Setting<'py> {
    /// Gives the report as dicts and lists. An exception, even that of a note, leaves an old output as it was.
    fn run<R: Serialize + Send>(
        self,
        prepare: impl FnOnce() -> Result<Job<R>, Error> + Send,
    ) -> PyResult<Bound<'py, PyAny>> {
        let Self { threads, watcher } = self;
        Target::from_env().context("PACKMAT_TARGET").map_err(to_python)?;
        // In a shared pool, calls from several of Python's threads would wait for each other.
        let pool = new_pool(threads).map_err(to_python)?;
        let mut job = watch(&watcher, 0, |_| Ok(pool.install(prepare)?))?;
        note_all(&watcher, &mem::take(&mut job.notes))?;
        let mut staged =
            watch(&watcher, job.value_count(), |progress| Ok(pool.install(|| job.run(progress))?))?;
        note_all(&watcher, &mem::take(&mut staged.notes))?;
        let finished = watcher.py().detach(|| staged.commit()).map_err(to_python)?;
        note_all(&watcher, &finished.notes)?;
        Ok(pythonize::pythonize(watcher.py(), &finished.report)?)
    }
}

#[derive(FromPyObject)]
pub(crate) enum Weights {
    Path(PathBuf),
    Model(Py<Store>),
    Arrays(Vec<Given>),
}

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub(crate) struct PackOptions {
    output: Option<PathBuf>,
    codec: Option<String>,
    bits: Option<f64>,
    size: Option<String>,
    tensor: Vec<(String, String)>,
    prune: Vec<(String, f64)>,
    transpose: Vec<String>,
    calibration: Option<PathBuf>,
    calibration_text: Vec<PathBuf>,
    gemma: bool,
    tokenizer: Option<PathBuf>,
    dry_run: bool,
}

#[pyfunction]
pub(crate) fn pack<'py>(
    source: Weights,
    options: PackOptions,
    reading: Reading,
    setting: Setting<'py>,
) -> PyResult<Bound<'py, PyAny>> {
    let mut pack = Pack::of(match source {
        Weights::Path(path) => Source::Path(path),
        Weights::Model(model) => Source::Model(model.get().stored().clone()),
        Weights::Arrays(arrays) => Source::Tensors(to_store(arrays).map_err(to_python)?),
    });
    pack.output = options.output;
    pack.codec = parsed("codec", options.codec)?;
    pack.bits = checked("bits", options.bits.map(BitsPerWeight::new).transpose())?;
    pack.size = checked("size", options.size.map(parse_size::parse_size).transpose())?;
    for (glob, codec) in options.tensor {
        pack.tensor.push((glob, checked("tensor", codec.parse())?));
    }
    for (glob, density) in options.prune {
        pack.prune.push((glob, checked("prune", Density::new(density))?));
    }
    pack.transpose = options.transpose;
    pack.calibration = options.calibration.map(CalibrationChoice::of_argument).unwrap_or_default();
    pack.calibration_text = options.calibration_text;
    pack.gemma = options.gemma;
    pack.tokenizer = options.tokenizer;
    pack.dry_run = options.dry_run;
    pack.reading = reading.into_options()?;
    pack.interface = Interface::Python;
    setting.run(|| pack.prepare())
}

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub(crate) struct UnpackOptions {
    output: PathBuf,
    dtype: Option<String>,
    hf: bool,
    shard_size: Option<String>,
    only: Vec<String>,
}

#[pyfunction]
pub(crate) fn unpack<'py>(
    file: PathBuf,
    options: UnpackOptions,
    reading: Reading,
    setting: Setting<'py>,
) -> PyResult<Bound<'py, PyAny>> {
    let mut unpack = Unpack::new(file, options.output);
    unpack.dtype = parsed("dtype", options.dtype)?;
    unpack.hf = options.hf;
    let bytes = checked("shard_size", options.shard_size.map(parse_size::parse_size).transpose())?;
    unpack.shard_size = checked("shard_size", bytes.map(NonZeroU64::try_from).transpose())?;
    unpack.only = options.only;
    unpack.reading = reading.into_options()?;
    unpack.interface = Interface::Python;
    setting.run(|| unpack.prepare())
}

#[pyfunction]
pub(crate) fn diff<'py>(
    a: PathBuf,
    b: PathBuf,
    only: Vec<String>,
    reading: Reading,
    setting: Setting<'py>,
) -> PyResult<Bound<'py, PyAny>> {
    let mut diff = Diff::new(a, b);
    diff.only = only;
    diff.reading = reading.into_options()?;
    diff.interface = Interface::Python;
    setting.run(|| diff.prepare())
}

#[pyfunction]
pub(crate) fn verify<'py>(
    file: PathBuf,
    reading: Reading,
    setting: Setting<'py>,
) -> PyResult<Bound<'py, PyAny>> {
    let mut verify = Verify::new(file);
    verify.reading = reading.into_options()?;
    verify.interface = Interface::Python;
    setting.run(|| verify.prepare())
}

#[pyfunction]
pub(crate) fn average<'py>(
    models: Vec<PathBuf>,
    output: PathBuf,
    weights: Vec<f64>,
    codec: Option<String>,
    calibration: Option<PathBuf>,
    reading: Reading,
    setting: Setting<'py>,
) -> PyResult<Bound<'py, PyAny>> {
    let mut average = Average::new(models, output);
    average.weights = weights;
    average.codec = parsed("codec", codec)?;
    average.calibration = calibration.map(CalibrationChoice::of_argument).unwrap_or_default();
    average.reading = reading.into_options()?;
    average.interface = Interface::Python;
    setting.run(|| average.prepare())
}
