//! The types that a record may hold, each with its encoding.

use crate::reader::Reader;
use crate::writer::Writer;
use crate::{Error, MAX_ELEMENTS, MAX_STRING};

/// A list of fields. `Default` gives the values of those that older data lacks.
pub trait Record: Clone + Default {
    /// Shows `visitor` every field, in order.
    ///
    /// # Errors
    ///
    /// It passes on the first error of `visitor`.
    fn visit(&mut self, visitor: &mut impl Visitor) -> Result<(), Error>;
}

/// An enum that is stored as one of a closed set of numbers.
pub trait Enum: Copy {
    /// The stored number.
    fn number(self) -> u32;
    /// The value of a stored number, if it has one.
    fn from_number(number: u32) -> Option<Self>;
}

/// Reads or writes the fields that it is shown.
pub trait Visitor: Sized + sealed::Visitor {
    /// Visits one field.
    ///
    /// # Errors
    ///
    /// It fails if the value is truncated, or is one that the encoding forbids.
    fn field<F: Field>(&mut self, field: &mut F) -> Result<(), Error>;

    /// Visits one field that is an enum.
    ///
    /// # Errors
    ///
    /// It fails if the enum has no value of the stored number.
    fn enumeration<E: Enum>(&mut self, field: &mut E) -> Result<(), Error> {
        let mut number = field.number();
        self.field(&mut number)?;
        let name = std::any::type_name::<E>().rsplit("::").next().unwrap_or_default();
        *field = E::from_number(number).ok_or(Error::Enum { name, number })?;
        Ok(())
    }
}

/// A type that [`Visitor::field`] takes.
///
/// | Type | Words |
/// | --- | --- |
/// | `u32`, `i32`, `bool`, finite `f32` | one |
/// | `u64` | two, the low one first |
/// | `String`: ASCII, up to 256 bytes | a word count, then the bytes padded with NULs |
/// | `Vec` of up to 65,536 fields | an element count, then the elements |
/// | [`Record`] | a word count, then the fields |
/// | [`Text`] | a byte count, then the bytes padded with NULs |
/// | `Option` of a field, at the end of a record | none for `None`, so that older data is written back as it was |
pub trait Field: sealed::Field {}

impl<F: sealed::Field> Field for F {}

/// Any UTF-8 text below 4 GiB. This type is packmat's own: gemma.cpp has no reader for it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Text(pub String);

#[allow(unreachable_pub, reason = "nameable only here, which seals the public traits")]
pub(crate) mod sealed {
    use super::{Error, Reader, Writer};

    pub trait Visitor {}

    pub trait Field: Default {
        /// Called only while the record has a word left.
        fn read(&mut self, reader: &mut Reader<'_>) -> Result<(), Error>;
        fn write(&mut self, writer: &mut Writer<'_>) -> Result<(), Error>;
    }
}

macro_rules! one_word {
    ($($type:ty: |$word:ident| $decode:expr, |$value:ident| $encode:expr;)+) => {$(
        impl sealed::Field for $type {
            fn read(&mut self, reader: &mut Reader<'_>) -> Result<(), Error> {
                let $word = reader.word()?;
                *self = $decode;
                Ok(())
            }

            fn write(&mut self, writer: &mut Writer<'_>) -> Result<(), Error> {
                let $value = *self;
                writer.word($encode)
            }
        }
    )+};
}

one_word! {
    u32: |word| word, |value| value;
    i32: |word| word as i32, |value| value as u32;
    f32: |word| finite(f32::from_bits(word))?, |value| finite(value)?.to_bits();
    bool: |word| if word < 2 { word == 1 } else { return Err(Error::Bool(word)) }, |value| value.into();
}

fn finite(value: f32) -> Result<f32, Error> {
    if value.is_finite() { Ok(value) } else { Err(Error::NotFinite) }
}

impl sealed::Field for u64 {
    fn read(&mut self, reader: &mut Reader<'_>) -> Result<(), Error> {
        let low = reader.word()?;
        let mut high = (*self >> 32) as u32;
        reader.field(&mut high)?;
        *self = u64::from(high) << 32 | u64::from(low);
        Ok(())
    }

    fn write(&mut self, writer: &mut Writer<'_>) -> Result<(), Error> {
        writer.word(*self as u32)?;
        writer.word((*self >> 32) as u32)
    }
}

impl sealed::Field for String {
    fn read(&mut self, reader: &mut Reader<'_>) -> Result<(), Error> {
        let words = reader.word()?;
        let bytes = reader.words(words)?;
        if bytes.len() > MAX_STRING
            || !bytes.is_ascii()
            || bytes.chunks(4).any(|word| word == [0; 4])
        {
            return Err(Error::String);
        }
        *self = String::from_utf8_lossy(bytes).trim_end_matches('\0').to_owned();
        Ok(())
    }

    fn write(&mut self, writer: &mut Writer<'_>) -> Result<(), Error> {
        let has_zero_word = self.as_bytes().chunks(4).any(|word| word == [0; 4]);
        if self.len() > MAX_STRING || !self.is_ascii() || has_zero_word || self.ends_with('\0') {
            return Err(Error::String);
        }
        writer.padded(self.len().div_ceil(4), self.as_bytes())
    }
}

impl sealed::Field for Text {
    fn read(&mut self, reader: &mut Reader<'_>) -> Result<(), Error> {
        let len = reader.word()?;
        let bytes = &reader.words(len.div_ceil(4))?[..len as usize];
        self.0 = str::from_utf8(bytes).map_err(|_| Error::Text)?.to_owned();
        Ok(())
    }

    fn write(&mut self, writer: &mut Writer<'_>) -> Result<(), Error> {
        writer.padded(self.0.len(), self.0.as_bytes())
    }
}

impl<F: Field> sealed::Field for Vec<F> {
    fn read(&mut self, reader: &mut Reader<'_>) -> Result<(), Error> {
        let count = reader.word()? as usize;
        if count > MAX_ELEMENTS {
            return Err(Error::Elements(count));
        }
        self.clear();
        for _ in 0..count {
            let mut element = F::default();
            reader.element(&mut element)?;
            self.push(element);
        }
        Ok(())
    }

    fn write(&mut self, writer: &mut Writer<'_>) -> Result<(), Error> {
        if self.len() > MAX_ELEMENTS {
            return Err(Error::Elements(self.len()));
        }
        writer.word(self.len() as u32)?;
        self.iter_mut().try_for_each(|element| element.write(writer))
    }
}

impl<F: Field> sealed::Field for Option<F> {
    fn read(&mut self, reader: &mut Reader<'_>) -> Result<(), Error> {
        self.get_or_insert_default().read(reader)
    }

    fn write(&mut self, writer: &mut Writer<'_>) -> Result<(), Error> {
        match self {
            Some(field) => field.write(writer),
            None => {
                writer.end_record();
                Ok(())
            }
        }
    }
}

impl<R: Record> sealed::Field for R {
    fn read(&mut self, reader: &mut Reader<'_>) -> Result<(), Error> {
        reader.record(self)
    }

    fn write(&mut self, writer: &mut Writer<'_>) -> Result<(), Error> {
        writer.record(self)
    }
}
