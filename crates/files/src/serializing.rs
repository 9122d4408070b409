//! How the fields of reports appear in JSON.

use std::fmt::Display;
use std::path::{Path, PathBuf};

use packmat_tensor::Distortion;
use serde::{Serialize, Serializer};

pub(crate) fn text<S: Serializer>(value: &impl Display, out: S) -> Result<S::Ok, S::Error> {
    out.collect_str(value)
}

pub(crate) fn optional_text<S: Serializer>(
    value: &Option<impl Display>,
    out: S,
) -> Result<S::Ok, S::Error> {
    value.as_ref().map(ToString::to_string).serialize(out)
}

/// A name need not be UTF-8.
pub(crate) fn path<S: Serializer>(path: &Path, out: S) -> Result<S::Ok, S::Error> {
    text(&path.display(), out)
}

pub(crate) fn optional_path<S: Serializer>(
    path: &Option<PathBuf>,
    out: S,
) -> Result<S::Ok, S::Error> {
    optional_text(&path.as_deref().map(Path::display), out)
}

/// JSON has no infinity, and Python's reports should equal the command's.
pub(crate) fn if_finite<S: Serializer>(number: &Option<f64>, out: S) -> Result<S::Ok, S::Error> {
    number.filter(|number| number.is_finite()).serialize(out)
}

pub(crate) fn distortion<S: Serializer>(
    distortion: &Option<Distortion>,
    out: S,
) -> Result<S::Ok, S::Error> {
    #[derive(Serialize)]
    struct Fields {
        #[serde(serialize_with = "if_finite")]
        snr_db: Option<f64>,
        #[serde(serialize_with = "if_finite")]
        max_error: Option<f64>,
        values: u64,
        exact: u64,
        sign_flips: u64,
    }
    let fields = distortion.map(|distortion| Fields {
        snr_db: Some(distortion.snr_db()),
        max_error: Some(distortion.max_error().into()),
        values: distortion.count(),
        exact: distortion.exact(),
        sign_flips: distortion.sign_flips(),
    });
    fields.serialize(out)
}
