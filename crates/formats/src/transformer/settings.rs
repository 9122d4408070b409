//! Single settings of a `config.json`, with errors that name them.

use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::Error;

const MOST_SIZE: usize = 1 << 24;

pub(super) struct Settings(pub(super) Value);

pub(super) fn not_implemented(name: &str, value: &Value) -> Error {
    Error::unsupported(format!("config.json sets {name} to {value}, which is not implemented"))
}

impl Settings {
    pub(super) fn optional<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>, Error> {
        serde_json::from_value(self.0[name].clone())
            .map_err(|error| Error::invalid(format!("{name} in config.json: {error}")))
    }

    pub(super) fn size(&self, name: &str, default: Option<usize>) -> Result<usize, Error> {
        match self.optional(name)?.or(default) {
            Some(size @ 1..=MOST_SIZE) => Ok(size),
            Some(size) => Err(Error::invalid(format!("config.json sets {name} to {size}"))),
            None => Err(Error::invalid(format!("config.json lacks {name}"))),
        }
    }

    /// A number that something is divided by.
    pub(super) fn positive(&self, name: &str) -> Result<Option<f32>, Error> {
        match self.optional::<f32>(name)? {
            Some(number) if !(number > 0.0 && number.is_finite()) => {
                Err(Error::invalid(format!("config.json sets {name} to {number}")))
            }
            number => Ok(number),
        }
    }

    pub(super) fn flag(&self, name: &str) -> Result<bool, Error> {
        Ok(self.optional(name)?.unwrap_or(false))
    }

    /// Refuses a setting that is present with another value.
    pub(super) fn require(&self, name: &str, value: impl Into<Value>) -> Result<(), Error> {
        let found = &self.0[name];
        let value = value.into();
        let is_equal = *found == value || found.as_f64().is_some_and(|found| value == found);
        if found.is_null() || is_equal { Ok(()) } else { Err(not_implemented(name, found)) }
    }
}
