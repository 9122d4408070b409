//! The name of a blob.

use std::fmt;

use crate::Error;

/// One to sixteen bytes, none of them NUL.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key(pub(crate) [u8; 16]);

impl Key {
    /// Checks `name`.
    ///
    /// # Errors
    ///
    /// It fails if that is empty, is longer than 16 bytes or holds a NUL.
    pub fn new(name: impl AsRef<[u8]>) -> Result<Self, Error> {
        let name = name.as_ref();
        if name.is_empty() || name.len() > 16 || name.contains(&0) {
            return Err(Error::InvalidKey(String::from_utf8_lossy(name).into_owned()));
        }
        let mut padded = [0; 16];
        padded[..name.len()].copy_from_slice(name);
        Ok(Self(padded))
    }

    pub(crate) fn from_padded(padded: &[u8]) -> Result<Self, Error> {
        Self::new(&padded[..padded.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1)])
    }
}

impl AsRef<[u8]> for Key {
    fn as_ref(&self) -> &[u8] {
        &self.0[..self.0.iter().position(|&byte| byte == 0).unwrap_or(16)]
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&String::from_utf8_lossy(self.as_ref()))
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}", self.to_string())
    }
}
