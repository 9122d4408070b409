//! Options as the Python half passes them, and as the library's types.

use std::str::FromStr;

use packmat_files::OpenOptions;
use packmat_tensor::Fixed;
use pyo3::prelude::*;

use crate::errors::to_python;

/// A value of the option `name`, or an error that names both.
pub(crate) fn checked<T>(name: &str, value: Result<T, impl Into<anyhow::Error>>) -> PyResult<T> {
    value.map_err(|error| to_python(error.into().context(format!("`{name}`"))))
}

pub(crate) fn parsed<T: FromStr<Err: Into<anyhow::Error>>>(
    name: &str,
    text: Option<String>,
) -> PyResult<Option<T>> {
    checked(name, text.map(|text| text.parse()).transpose())
}

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub(crate) struct Reading {
    no_map: Option<bool>,
    variant: Option<String>,
    model: Option<String>,
    nuq_layout: Option<String>,
    lyra_fixed16: Option<i64>,
}

impl Reading {
    pub(crate) fn into_options(self) -> PyResult<OpenOptions> {
        let mut options = OpenOptions::default();
        options.copy = self.no_map == Some(true);
        options.variant = self.variant;
        options.gemma.model = parsed("model", self.model)?;
        options.gemma.nuq_layout = parsed("nuq_layout", self.nuq_layout)?;
        options.lyra_fixed16 =
            checked("lyra_fixed16", self.lyra_fixed16.map(fixed_format).transpose())?;
        Ok(options)
    }
}

fn fixed_format(exponent_bits: i64) -> anyhow::Result<Fixed<i16>> {
    Ok(Fixed::new(exponent_bits.try_into()?)?)
}
