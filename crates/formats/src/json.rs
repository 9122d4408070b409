//! JSON that people may have edited.

use crate::Error;

pub(crate) fn parse<T: serde::de::DeserializeOwned>(name: &str, bytes: &[u8]) -> Result<T, Error> {
    Error::check_limit(
        "the size of a JSON file",
        bytes.len() as u64,
        packmat_tensor::MAX_METADATA_BYTES,
    )?;
    let without_mark = bytes.strip_prefix("\u{FEFF}".as_bytes()).unwrap_or(bytes);
    serde_json::from_slice(without_mark)
        .map_err(|error| Error::invalid(format!("{name} is not valid: {error}")))
}
