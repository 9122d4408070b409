//! Where the keys and values come from: a cache, or the caller's memory.

use super::slab::Side;
use super::{Cache, Heads};
use crate::Error;

/// What queries attend to. A `&Cache` converts to it.
#[derive(Clone, Copy, Debug)]
pub struct KeysAndValues<'a>(pub(super) Source<'a>);

#[derive(Clone, Copy, Debug)]
pub(super) enum Source<'a> {
    Cache(&'a Cache),
    Borrowed { keys: Heads<'a>, values: Heads<'a>, picks: Option<&'a [i32]> },
}

impl<'a> KeysAndValues<'a> {
    /// The caller's own. They may differ in their types, and in the length of a head.
    ///
    /// # Errors
    ///
    /// It fails unless they have as many tokens and heads.
    pub fn new(keys: Heads<'a>, values: Heads<'a>) -> Result<Self, Error> {
        let [tokens, heads, _] = keys.shape();
        let [value_tokens, value_heads, _] = values.shape();
        Error::check_shape(
            "the values' tokens and heads",
            [tokens, heads],
            [value_tokens, value_heads],
        )?;
        Ok(Self(Source::Borrowed { keys, values, picks: None }))
    }

    /// Only the tokens with these numbers, in this order, as when several sequences share their memory. A negative
    /// number stands for a token of zeros, which a mask should hide.
    ///
    /// # Errors
    ///
    /// It fails if there is no such token, for a cache, and if tokens have been picked before.
    pub fn pick(self, tokens: &'a [i32]) -> Result<Self, Error> {
        let Source::Borrowed { keys, values, picks: None } = self.0 else {
            return Err(Error::Invalid(
                "tokens are picked once, from the caller's own keys and values".into(),
            ));
        };
        let count = keys.shape()[0];
        match tokens.iter().max().and_then(|&last| usize::try_from(last).ok()) {
            Some(last) if last >= count => {
                Err(Error::Invalid(format!("token {last} is picked, but there are only {count}")))
            }
            _ => Ok(Self(Source::Borrowed { keys, values, picks: Some(tokens) })),
        }
    }
}

impl<'a> From<&'a Cache> for KeysAndValues<'a> {
    fn from(cache: &'a Cache) -> Self {
        Self(Source::Cache(cache))
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Shape {
    pub(super) tokens: usize,
    pub(super) heads: usize,
    pub(super) key_len: usize,
    pub(super) value_len: usize,
}

impl Shape {
    pub(super) fn len(&self, side: Side) -> usize {
        if side == Side::Keys { self.key_len } else { self.value_len }
    }
}

impl Source<'_> {
    pub(super) fn shape(&self) -> Shape {
        match self {
            Self::Cache(cache) => Shape {
                tokens: cache.len(),
                heads: cache.heads(),
                key_len: cache.head_len(),
                value_len: cache.head_len(),
            },
            Self::Borrowed { keys, values, picks } => {
                let [tokens, heads, key_len] = keys.shape();
                let tokens = picks.map_or(tokens, <[i32]>::len);
                Shape { tokens, heads, key_len, value_len: values.shape()[2] }
            }
        }
    }
}
