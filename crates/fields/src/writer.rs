//! Encoding.

use crate::field::sealed;
use crate::{Error, Field, Record, Visitor};

/// Appends `record` to `bytes` as one message.
///
/// # Errors
///
/// It fails for a value that the encoding forbids, and `bytes` is then as it was.
pub fn write<R: Record>(record: &R, bytes: &mut Vec<u8>) -> Result<(), Error> {
    let start = bytes.len();
    // One list of fields serves reading too, so it needs a record that it may change.
    let result = Writer { bytes, ended: false }.record(&mut record.clone());
    result.inspect_err(|_| bytes.truncate(start))
}

#[allow(unreachable_pub, reason = "appears in a sealed trait")]
pub struct Writer<'a> {
    bytes: &'a mut Vec<u8>,
    /// Whether the innermost record has left out an optional field.
    ended: bool,
}

impl Writer<'_> {
    pub(crate) fn word(&mut self, word: u32) -> Result<(), Error> {
        if self.ended {
            return Err(Error::AfterAbsent);
        }
        self.bytes.extend(word.to_le_bytes());
        Ok(())
    }

    pub(crate) fn padded(&mut self, count: usize, bytes: &[u8]) -> Result<(), Error> {
        self.word(count.try_into().map_err(|_| Error::TooLong)?)?;
        self.bytes.extend(bytes);
        self.bytes.extend(&[0; 3][..bytes.len().wrapping_neg() % 4]);
        Ok(())
    }

    pub(crate) fn end_record(&mut self) {
        self.ended = true;
    }

    pub(crate) fn record(&mut self, record: &mut impl Record) -> Result<(), Error> {
        self.word(0)?;
        let start = self.bytes.len();
        record.visit(self)?;
        self.ended = false;
        let len = u32::try_from((self.bytes.len() - start) / 4).map_err(|_| Error::TooLong)?;
        self.bytes[start - 4..start].copy_from_slice(&len.to_le_bytes());
        Ok(())
    }
}

impl sealed::Visitor for Writer<'_> {}

impl Visitor for Writer<'_> {
    fn field<F: Field>(&mut self, field: &mut F) -> Result<(), Error> {
        field.write(self)
    }
}
