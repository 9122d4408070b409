//! Reading keys as the types that they are meant to have, with errors that name them.

use super::{Array, Metadata, Value};
use crate::Error;

/// The keys that start with one prefix.
pub(super) struct Keys<'a> {
    metadata: &'a Metadata,
    prefix: String,
}

/// What a key can be read as.
pub(super) trait FromValue: Sized {
    const WANTED: &str;

    fn from_value(value: Value) -> Option<Self>;
}

impl<'a> Keys<'a> {
    pub(super) fn new(metadata: &'a Metadata, prefix: &str) -> Self {
        Self { metadata, prefix: format!("{prefix}.") }
    }

    pub(super) fn optional<T: FromValue>(&self, name: &str) -> Result<Option<T>, Error> {
        let key = format!("{}{name}", self.prefix);
        let Some(value) = self.metadata.get(&key) else { return Ok(None) };
        let kind = value.type_name();
        T::from_value(value).map(Some).ok_or_else(|| {
            Error::unsupported(format!(
                "the key {key} holds a value of type {kind}, not {}",
                T::WANTED
            ))
        })
    }

    pub(super) fn required<T: FromValue>(&self, name: &str) -> Result<T, Error> {
        self.optional(name)?
            .ok_or_else(|| Error::invalid(format!("it lacks the key {}{name}", self.prefix)))
    }
}

impl FromValue for u32 {
    const WANTED: &str = "one count";

    /// A list with an entry for each layer will do if they are all the same.
    fn from_value(value: Value) -> Option<Self> {
        fn same<T: Copy + PartialEq + TryInto<u32>>(items: &[T]) -> Option<u32> {
            let first = *items.first()?;
            first.try_into().ok().filter(|_| items.iter().all(|&item| item == first))
        }
        match value {
            Value::U32(count) => Some(count),
            Value::I32(count) => same(&[count]),
            Value::U64(count) => same(&[count]),
            Value::I64(count) => same(&[count]),
            Value::Array(Array::U32(counts)) => same(&counts),
            Value::Array(Array::I32(counts)) => same(&counts),
            _ => None,
        }
    }
}

impl FromValue for Vec<u32> {
    const WANTED: &str = "an array of counts";

    fn from_value(value: Value) -> Option<Self> {
        match value {
            Value::Array(Array::U32(counts)) => Some(counts),
            Value::Array(Array::I32(counts)) => {
                counts.into_iter().map(|count| count.try_into().ok()).collect()
            }
            _ => None,
        }
    }
}

/// The shortest decimal that gives the f32, which is what the model's config had.
impl FromValue for f64 {
    const WANTED: &str = "a finite f32";

    fn from_value(value: Value) -> Option<Self> {
        let Value::F32(number) = value else { return None };
        number.to_string().parse().ok().filter(|number: &Self| number.is_finite())
    }
}

macro_rules! plain {
    ($($type:ty, $wanted:literal: $pattern:pat => $value:ident;)+) => {$(
        impl FromValue for $type {
            const WANTED: &str = $wanted;

            fn from_value(value: Value) -> Option<Self> {
                if let $pattern = value { Some($value) } else { None }
            }
        }
    )+};
}

plain! {
    bool, "a bool": Value::Bool(flag) => flag;
    String, "a string": Value::String(text) => text;
    Vec<bool>, "an array of bool": Value::Array(Array::Bool(items)) => items;
    Vec<i32>, "an array of i32": Value::Array(Array::I32(items)) => items;
    Vec<f32>, "an array of f32": Value::Array(Array::F32(items)) => items;
    Vec<String>, "an array of strings": Value::Array(Array::String(items)) => items;
}
