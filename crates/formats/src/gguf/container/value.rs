//! The typed values of metadata.

use std::fmt;

use serde::Serialize;

use super::cursor::{Cursor, put_string};
use crate::Error;

/// Arrays may hold arrays, up to this depth.
const MAX_DEPTH: usize = 8;
const STRING: u32 = 8;
const ARRAY: u32 = 9;
/// The items of an array that are shown.
const SHOWN: usize = 8;

/// Something that an array can hold.
trait Item: Sized {
    /// The fewest bytes that one takes.
    const SIZE: usize;

    fn read(cursor: &mut Cursor<'_>) -> Result<Self, Error>;
    fn write(&self, out: &mut Vec<u8>);
}

macro_rules! numbers {
    ($($type:ty),+) => {$(
        impl Item for $type {
            const SIZE: usize = size_of::<Self>();

            fn read(cursor: &mut Cursor<'_>) -> Result<Self, Error> {
                cursor.number()
            }

            fn write(&self, out: &mut Vec<u8>) {
                out.extend(self.to_le_bytes());
            }
        }
    )+};
}

numbers!(u8, i8, u16, i16, u32, i32, u64, i64, f32, f64);

impl Item for bool {
    const SIZE: usize = 1;

    fn read(cursor: &mut Cursor<'_>) -> Result<Self, Error> {
        Ok(cursor.number::<u8>()? != 0)
    }

    fn write(&self, out: &mut Vec<u8>) {
        out.push(u8::from(*self));
    }
}

impl Item for String {
    const SIZE: usize = 8;

    fn read(cursor: &mut Cursor<'_>) -> Result<Self, Error> {
        Ok(Self::from_utf8_lossy(cursor.string()?).into_owned())
    }

    fn write(&self, out: &mut Vec<u8>) {
        put_string(self, out);
    }
}

fn read_items<T: Item>(cursor: &mut Cursor<'_>) -> Result<Vec<T>, Error> {
    let count = cursor.number()?;
    (0..cursor.expect_room(count, T::SIZE)?).map(|_| T::read(cursor)).collect()
}

fn write_items<T: Item>(kind: u32, items: &[T], out: &mut Vec<u8>) {
    kind.write(out);
    (items.len() as u64).write(out);
    items.iter().for_each(|item| item.write(out));
}

fn unknown_kind(kind: u32) -> Error {
    Error::invalid(format!("it has a value of the unknown type {kind}: the file is damaged"))
}

macro_rules! values {
    ($($variant:ident($type:ty) = $kind:tt, $name:literal;)+) => {
        /// A value of a file's [`Metadata`](super::Metadata). Bytes of a string that are not UTF-8 are
        /// shown as U+FFFD.
        ///
        /// It serializes as the plain value, without its type.
        #[derive(Clone, Debug, PartialEq, Serialize)]
        #[serde(untagged)]
        #[non_exhaustive]
        pub enum Value {
            $(#[doc = concat!("One ", $name, ".")] $variant($type),)+
        }

        /// A list of values of one type.
        #[derive(Clone, Debug, PartialEq, Serialize)]
        #[serde(untagged)]
        #[non_exhaustive]
        pub enum Array {
            $(#[doc = concat!("Each is one ", $name, ".")] $variant(Vec<$type>),)+
        }

        impl Value {
            /// GGUF's name for its type, such as `u32`, `string` or `array`.
            #[doc(hidden)]
            pub fn type_name(&self) -> &'static str {
                match self {
                    $(Self::$variant(_) => $name,)+
                }
            }

            /// Reads a type and a value that [`skip`] has passed.
            pub(super) fn read(cursor: &mut Cursor<'_>) -> Result<Self, Error> {
                match cursor.number()? {
                    $($kind => Item::read(cursor).map(Self::$variant),)+
                    other => Err(unknown_kind(other)),
                }
            }

            /// With its type.
            pub(super) fn to_bytes(&self) -> Vec<u8> {
                let mut out = Vec::new();
                match self {
                    $(Self::$variant(value) => {
                        u32::write(&$kind, &mut out);
                        value.write(&mut out);
                    })+
                }
                out
            }
        }

        impl Array {
            /// GGUF's name for the type of its items.
            #[doc(hidden)]
            pub fn item_type_name(&self) -> &'static str {
                match self {
                    $(Self::$variant(_) => $name,)+
                }
            }
        }

        impl Item for Array {
            const SIZE: usize = 12;

            fn read(cursor: &mut Cursor<'_>) -> Result<Self, Error> {
                match cursor.number()? {
                    $($kind => read_items(cursor).map(Self::$variant),)+
                    other => Err(unknown_kind(other)),
                }
            }

            fn write(&self, out: &mut Vec<u8>) {
                match self {
                    $(Self::$variant(items) => write_items($kind, items, out),)+
                }
            }
        }

        fn least_size(kind: u32) -> Result<usize, Error> {
            match kind {
                $($kind => Ok(<$type>::SIZE),)+
                other => Err(unknown_kind(other)),
            }
        }

        impl fmt::Display for Value {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                match self {
                    $(Self::$variant(value) => value.fmt(f),)+
                }
            }
        }

        /// A long one is cut short.
        impl fmt::Display for Array {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                match self {
                    $(Self::$variant(items) => show(items, f),)+
                }
            }
        }

        $(
            impl From<$type> for Value {
                fn from(value: $type) -> Self {
                    Self::$variant(value)
                }
            }

            impl From<Vec<$type>> for Value {
                fn from(items: Vec<$type>) -> Self {
                    Self::Array(Array::$variant(items))
                }
            }
        )+
    };
}

values! {
    U8(u8) = 0, "u8";
    I8(i8) = 1, "i8";
    U16(u16) = 2, "u16";
    I16(i16) = 3, "i16";
    U32(u32) = 4, "u32";
    I32(i32) = 5, "i32";
    F32(f32) = 6, "f32";
    Bool(bool) = 7, "bool";
    String(String) = STRING, "string";
    Array(Array) = ARRAY, "array";
    U64(u64) = 10, "u64";
    I64(i64) = 11, "i64";
    F64(f64) = 12, "f64";
}

impl From<&str> for Value {
    fn from(text: &str) -> Self {
        Self::String(text.into())
    }
}

fn show(items: &[impl fmt::Display], f: &mut fmt::Formatter<'_>) -> fmt::Result {
    let shown: Vec<String> = items.iter().take(SHOWN).map(ToString::to_string).collect();
    match items.len() - shown.len() {
        0 => write!(f, "[{}]", shown.join(", ")),
        more => write!(f, "[{} and {more} more]", shown.join(", ")),
    }
}

/// Whether the bytes of a type and a value are those of an array of arrays.
pub(super) fn is_nested(bytes: &[u8]) -> bool {
    bytes.starts_with([ARRAY.to_le_bytes(); 2].as_flattened())
}

/// Whether they are those of a string.
pub(super) fn is_string(bytes: &[u8]) -> bool {
    bytes.starts_with(&STRING.to_le_bytes())
}

/// Checks a type and a value, and passes them without allocating.
pub(super) fn skip(cursor: &mut Cursor<'_>) -> Result<(), Error> {
    let kind = cursor.number()?;
    skip_items(cursor, kind, 1, 0)
}

fn skip_items(cursor: &mut Cursor<'_>, kind: u32, count: u64, depth: usize) -> Result<(), Error> {
    Error::check_limit("the depth of its arrays", depth as u64, MAX_DEPTH)?;
    let size = least_size(kind)?;
    let mut items = 0..cursor.expect_room(count, size)?;
    match kind {
        STRING => items.try_for_each(|_| cursor.string().map(drop)),
        ARRAY => items.try_for_each(|_| {
            let kind = cursor.number()?;
            let count = cursor.number()?;
            skip_items(cursor, kind, count, depth + 1)
        }),
        _ => cursor.take(count, size).map(drop),
    }
}
