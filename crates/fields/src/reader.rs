//! Decoding, with the rules for older and newer data.

use crate::field::sealed;
use crate::{Error, Field, MAX_ELEMENTS, Record, Visitor};

/// A decoded record, and how the data's version differed from the reader's.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Message<'a, R> {
    /// The record.
    pub value: R,
    /// How many fields and vector elements the data lacked. They keep their defaults.
    pub missing: usize,
    /// How many words the reader has no field for. They were skipped.
    pub extra: usize,
    /// The bytes after this message, where the next one would start.
    pub rest: &'a [u8],
}

/// Decodes the message at the start of `bytes`.
///
/// # Errors
///
/// It fails if the message is truncated, or holds a value that the encoding forbids.
pub fn read<R: Record>(bytes: &[u8]) -> Result<Message<'_, R>, Error> {
    let mut reader = Reader { bytes, missing: 0, extra: 0, absent_elements: 0 };
    let mut value = R::default();
    reader.record(&mut value)?;
    Ok(Message { value, missing: reader.missing, extra: reader.extra, rest: reader.bytes })
}

#[allow(unreachable_pub, reason = "appears in a sealed trait")]
pub struct Reader<'a> {
    /// What remains of the innermost record.
    bytes: &'a [u8],
    missing: usize,
    extra: usize,
    absent_elements: usize,
}

impl<'a> Reader<'a> {
    pub(crate) fn words(&mut self, count: u32) -> Result<&'a [u8], Error> {
        let needed = 4 * u64::from(count);
        let available = self.bytes.len() as u64;
        if needed > available {
            return Err(Error::Truncated { needed, available });
        }
        let (words, rest) = self.bytes.split_at(needed as usize);
        self.bytes = rest;
        Ok(words)
    }

    pub(crate) fn word(&mut self) -> Result<u32, Error> {
        let word = self.words(1)?;
        Ok(u32::from_le_bytes([word[0], word[1], word[2], word[3]]))
    }

    pub(crate) fn record(&mut self, record: &mut impl Record) -> Result<(), Error> {
        let len = self.word()?;
        let fields = self.words(len)?;
        let after = std::mem::replace(&mut self.bytes, fields);
        record.visit(self)?;
        self.extra += self.bytes.len() / 4;
        self.bytes = after;
        Ok(())
    }

    /// An absent element takes memory but no input, so a whole message gets one vector's worth.
    pub(crate) fn element(&mut self, element: &mut impl Field) -> Result<(), Error> {
        self.absent_elements += usize::from(self.bytes.is_empty());
        if self.absent_elements > MAX_ELEMENTS {
            return Err(Error::Elements(self.absent_elements));
        }
        self.field(element)
    }
}

impl sealed::Visitor for Reader<'_> {}

impl Visitor for Reader<'_> {
    fn field<F: Field>(&mut self, field: &mut F) -> Result<(), Error> {
        if self.bytes.is_empty() {
            self.missing += 1;
            return Ok(());
        }
        field.read(self)
    }
}
