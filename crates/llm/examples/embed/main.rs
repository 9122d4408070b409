//! Says how alike some sentences are to the first, with all-MiniLM-L6-v2 or another BERT.
//!
//! ```sh
//! packmat pack all-MiniLM-L6-v2/ -o minilm.sbs
//! cargo run --release --example embed -- minilm.sbs "A cat sleeps." "A kitten naps." "Prices rose."
//! ```

mod encoder;

use anyhow::{Context, Error, Result};
use encoder::Encoder;
use packmat_kernels::Precision;
use packmat_kernels::tensor::Store;
use tokenizers::Tokenizer;

fn main() -> Result<()> {
    let mut arguments = std::env::args().skip(1);
    let store = Store::open(arguments.next().context("give a packed model, and some sentences")?)?;
    let sentences: Vec<String> = arguments.collect();

    let tokenizer = store.file("tokenizer.json")?.context("the model has no tokenizer.json")?;
    let mut tokenizer = Tokenizer::from_bytes(tokenizer).map_err(Error::from_boxed)?;
    tokenizer.with_padding(None).with_truncation(None).map_err(Error::from_boxed)?;
    let encodings = tokenizer.encode_batch(sentences.clone(), true).map_err(Error::from_boxed)?;
    let tokens = Vec::from_iter(encodings.iter().map(|encoding| encoding.get_ids()));

    let embeddings = Encoder::load(&store, Precision::Int8)?.embed(&tokens)?;
    for (sentence, embedding) in sentences.iter().zip(&embeddings) {
        let cosine: f32 = embedding.iter().zip(&embeddings[0]).map(|(a, b)| a * b).sum();
        println!("{cosine:6.3}  {sentence}");
    }
    Ok(())
}
