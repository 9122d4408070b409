//! Turning tokens back into text as they come.

use std::fmt;

use tokenizers::Tokenizer;

use crate::tokenizer::without_panic;
use crate::{Result, invalid};

/// Spells tokens one by one. A token's text can depend on those before it, so give it the prompt too.
///
/// Bytes that are no UTF-8 become the replacement character, and the text goes on.
pub struct Decoder<'a> {
    tokenizer: &'a Tokenizer,
    /// The byte tokens of a character that is not whole yet, with their bytes. The tokenizer would
    /// replace a whole run of byte tokens for one stray byte, and so take back what has been spelled.
    pending: Vec<(u32, u8)>,
    /// The state of the tokenizer's stream: the recent tokens, the part of their text that has been
    /// given, and the number of tokens that only serve as context.
    recent: Vec<u32>,
    given: String,
    context_len: usize,
}

impl<'a> Decoder<'a> {
    pub(crate) fn new(tokenizer: &'a Tokenizer) -> Self {
        Self {
            tokenizer,
            pending: Vec::new(),
            recent: Vec::new(),
            given: String::new(),
            context_len: 0,
        }
    }

    /// The text that `token` adds. That is empty for a special token, and inside a character.
    ///
    /// # Errors
    ///
    /// It fails if the tokenizer's decoder does.
    pub fn spell(&mut self, token: u32) -> Result<String> {
        let Some(byte) = self.byte_of(token)? else {
            return Ok(self.replace_pending() + &self.step(token)?);
        };
        self.pending.push((token, byte));
        let mut text = String::new();
        loop {
            let bytes = Vec::from_iter(self.pending.iter().map(|&(_, byte)| byte));
            match str::from_utf8(&bytes).map_err(|error| error.error_len()) {
                Ok(_) => break,
                Err(None) => return Ok(text),
                Err(Some(stray)) => {
                    let later = self.pending.split_off(stray);
                    text += &self.replace_pending();
                    self.pending = later;
                }
            }
        }
        for (token, _) in std::mem::take(&mut self.pending) {
            text += &self.step(token)?;
        }
        Ok(text)
    }

    /// What has been held back, if the text ends inside a character.
    ///
    /// # Errors
    ///
    /// It fails if the tokenizer's decoder does.
    pub fn finish(mut self) -> Result<String> {
        Ok(self.held_back()? + &self.replace_pending())
    }

    /// The byte that a token such as `<0x0A>` stands for.
    fn byte_of(&self, token: u32) -> Result<Option<u8>> {
        let name = self.tokenizer.id_to_token(token).unwrap_or_default();
        let digits = name.strip_prefix("<0x").and_then(|rest| rest.strip_suffix('>'));
        match digits.and_then(|digits| u8::from_str_radix(digits, 16).ok()) {
            // Without a step for bytes, a tokenizer spells such a token as it is.
            Some(byte) if self.decode(&[token])? != name => Ok(Some(byte)),
            _ => Ok(None),
        }
    }

    fn replace_pending(&mut self) -> String {
        let had_any = !std::mem::take(&mut self.pending).is_empty();
        String::from_iter(had_any.then_some(char::REPLACEMENT_CHARACTER))
    }

    /// The stream holds back a text that ends in the replacement character, which may yet become another.
    fn held_back(&self) -> Result<String> {
        Ok(self.decode(&self.recent)?.strip_prefix(&self.given).unwrap_or_default().into())
    }

    fn step(&mut self, token: u32) -> Result<String> {
        let Self { tokenizer, recent, given, context_len, .. } = self;
        let step = || {
            tokenizers::step_decode_stream(tokenizer, vec![token], true, recent, given, context_len)
        };
        Ok(without_panic(step).map_err(invalid)?.unwrap_or_default())
    }

    fn decode(&self, tokens: &[u32]) -> Result<String> {
        without_panic(|| self.tokenizer.decode(tokens, true)).map_err(invalid)
    }
}

impl fmt::Debug for Decoder<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Decoder({:?})", self.given)
    }
}
