//! Which tokens a query sees.

use std::ops::Range;

use packmat_tensor::counted;

use crate::Error;

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Mask<'a> {
    pub(super) is_causal: bool,
    pub(super) window: Option<usize>,
    pub(super) is_padding: Option<&'a [bool]>,
}

impl Mask<'_> {
    pub(super) fn check(&self, queries: usize, tokens: usize) -> Result<(), Error> {
        if self.window == Some(0) {
            return Err(Error::Invalid(
                "a window of 0 tokens hides all; use `None` for no window".into(),
            ));
        }
        if queries > tokens && (self.is_causal || self.window.is_some()) {
            return Err(Error::Invalid(format!(
                "the queries of {} cannot belong to the cache's {tokens}; push their keys and values first",
                counted(queries, "token")
            )));
        }
        Error::check_length("the padding", tokens, self.is_padding.map_or(tokens, <[bool]>::len))
    }

    pub(super) fn most_seen(&self, tokens: usize) -> usize {
        tokens.min(self.window.unwrap_or(tokens))
    }

    /// Those of `tokens` that the query at `position` sees, padding aside. Both ends rise with the position.
    pub(super) fn seen(&self, position: usize, tokens: usize) -> Range<usize> {
        let reach = self.window.unwrap_or(usize::MAX);
        let end = position.saturating_add(if self.is_causal { 1 } else { reach }).min(tokens);
        (position + 1).saturating_sub(reach).min(end)..end
    }

    /// The first unbroken run among `tokens` that is no padding.
    pub(super) fn first_run(&self, tokens: Range<usize>) -> Option<Range<usize>> {
        let Some(is_padding) = self.is_padding else {
            return (!tokens.is_empty()).then_some(tokens);
        };
        let start = tokens.clone().find(|&token| !is_padding[token])?;
        Some(start..(start..tokens.end).find(|&token| is_padding[token]).unwrap_or(tokens.end))
    }
}
