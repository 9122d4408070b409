//! The `tokenizer` blob, which holds a SentencePiece model.

use packmat_tensor::{Bytes, Key, Store};

use super::TOKENIZER_KEY;
use crate::Error;
use crate::recognize::is_lfs_pointer;
use crate::side_files::SENTENCEPIECE_FILE;

/// The blob of a model that runs on token ids.
const ABSENT: &[u8] = b"unavailable";

pub(super) fn stored_in(store: &Store) -> Result<Option<Bytes>, Error> {
    Ok(store.blob(TOKENIZER_KEY)?.filter(|blob| **blob != *ABSENT))
}

/// Makes the side file the blob, or else keeps the old one. It may give a note.
pub(super) fn move_into_blob(store: &mut Store) -> Result<Option<&'static str>, Error> {
    let old = stored_in(store)?;
    let tokenizer = store.remove_file(SENTENCEPIECE_FILE)?.map(checked).transpose()?.or(old);
    let note = match &tokenizer {
        None => {
            Some("there is no tokenizer.model, so gemma.cpp needs its --tokenizer option for text")
        }
        // Such a model starts with the tag of its first piece.
        Some(bytes) if bytes.starts_with(b"\n") => None,
        Some(_) => Some(
            "the tokenizer does not look like a SentencePiece model; gemma.cpp aborts on any other",
        ),
    };
    store.insert_blob(Key::new(TOKENIZER_KEY)?, tokenizer.unwrap_or_else(|| Bytes::new(ABSENT)));
    Ok(note)
}

/// gemma.cpp aborts on a tokenizer that does not parse.
fn checked(bytes: Bytes) -> Result<Bytes, Error> {
    let is_markup = ["{", "\u{FEFF}", "<"].iter().any(|start| bytes.starts_with(start.as_bytes()));
    if bytes.is_empty() || is_markup || is_lfs_pointer(&bytes) {
        return Err(Error::unsupported(
            "the tokenizer is empty, JSON, HTML or a Git LFS pointer; gemma.cpp needs the SentencePiece tokenizer.model",
        ));
    }
    Ok(bytes)
}
