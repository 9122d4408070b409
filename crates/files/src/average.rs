//! The weighted mean of several models.

use std::path::PathBuf;

use packmat_console::output::spare_inputs;
use packmat_formats::{Conversion, OpenOptions, gguf, open_calibration};
use packmat_tensor::{Codec, Encoding, Error, PackOptions, Store, average, counted};

use crate::packing::{Calibration, Consumer, Packing};
use crate::reading::{is_array, open_alike};
use crate::{CalibrationChoice, Interface, Job, PackSummary};

/// Writes the weighted mean of several models.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Average {
    /// At least two with the same tensors, in any format that [`Pack`](crate::Pack) reads.
    pub models: Vec<PathBuf>,
    /// The file to write, as for [`Pack`](crate::Pack).
    pub output: PathBuf,
    /// A positive weight for each model. Without any, all are equal.
    pub weights: Vec<f64>,
    /// The codec of the float matrices. Without one, they get f32.
    pub codec: Option<Encoding>,
    /// As for [`Pack`](crate::Pack): by default, a language model calibrates itself for the codecs below 8 bits.
    pub calibration: CalibrationChoice,
    /// How the models are read.
    pub reading: OpenOptions,
    #[doc(hidden)]
    pub interface: Interface,
}

impl Average {
    /// With equal weights, and the default options.
    pub fn new(models: impl IntoIterator<Item: Into<PathBuf>>, output: impl Into<PathBuf>) -> Self {
        Self {
            models: models.into_iter().map(Into::into).collect(),
            output: output.into(),
            weights: Vec::new(),
            codec: None,
            calibration: CalibrationChoice::Automatic,
            reading: OpenOptions::default(),
            interface: Interface::Rust,
        }
    }

    /// Opens the models.
    ///
    /// # Errors
    ///
    /// It fails if the weights do not fit the models, if a model cannot be read, if the models' tensors differ in
    /// their names or shapes, and if the output is one of the inputs.
    pub fn prepare(self) -> Result<Job<PackSummary>, Error> {
        let Self { models: paths, output, mut weights, codec, calibration, reading, interface } =
            self;
        if paths.len() < 2 {
            return Err(Error::wrong_options("a mean takes at least two models"));
        }
        if weights.is_empty() {
            weights = vec![1.0; paths.len()];
        }
        if weights.len() != paths.len() {
            let [option, count] = [interface.option("weights"), counted(weights.len(), "weight")];
            return Err(Error::wrong_options(format!(
                "{option} has {count} for {} models",
                paths.len()
            )));
        }
        let (models, mut notes) = open_alike(&paths, &reading, interface)?;
        spare_inputs(&output, models.iter().flat_map(Store::sources))?;
        spare_inputs(&output, calibration.file())?;
        let models = models
            .into_iter()
            .zip(&paths)
            .map(|(model, path)| calibration.remove_from(model, path));
        let models = models.collect::<Result<Vec<_>, _>>()?;
        let mut store = average(&models.iter().zip(weights).collect::<Vec<_>>())?;
        // With very many tensors, the models' lists of them are worth freeing.
        drop(models);
        let mut options = PackOptions::default().codec(codec.unwrap_or(Codec::F32.into()));
        if codec.is_some() && is_array(&paths[0]) {
            options = options.lone_array();
        }
        if let Some(path) = calibration.file() {
            options = options.calibration(open_calibration(path, &reading)?);
        }
        let consumer = Consumer::of(&output);
        if consumer == Consumer::LlamaCpp {
            let more;
            Conversion { store, options, notes: more, .. } = gguf::convert(&store, &options)?;
            notes.extend(more);
        } else {
            gguf::spare_unquantized(&store, &mut options)?;
        }
        let is_only_arrays = is_array(&paths[0]);
        let calibration = Calibration::new(
            &calibration,
            &[],
            &store,
            &options,
            is_only_arrays,
            interface,
            &mut notes,
        )?;
        Packing { store, options, output: Some(output), consumer, calibration, notes, interface }
            .into_job()
    }
}
