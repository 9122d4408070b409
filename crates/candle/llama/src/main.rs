//! Runs candle's quantized Llama on its own layer and on packmat's, and compares speeds and logits.
//!
//! The model's file is compiled here unchanged, as the module `on_packmat`. To it, this crate is `candle`,
//! and differs from the real one only in `quantized::QMatMul`. In a model of your own, you would change the
//! line that names that type.

extern crate self as candle;

use std::io::{Read, Seek};
use std::time::Instant;

use candle_core::quantized::gguf_file::Content;
use candle_core::*;
use candle_transformers::models::quantized_llama as on_candle;
use candle_transformers::{quantized_nn, utils};

mod quantized {
    pub(crate) use candle_core::quantized::*;
    pub(crate) use packmat_candle::QMatMul;
}

include!(concat!(env!("OUT_DIR"), "/on_packmat.rs"));

const PROMPT_TOKENS: usize = 512;
const GENERATED_TOKENS: usize = 32;
/// The two take turns, so that a slow moment of the machine does not single one out.
const TURNS: usize = 2;

/// Reads tokens from a position on, and gives the logits after the last. Position 0 starts anew.
type Model = Box<dyn FnMut(&[u32], usize) -> Result<Tensor>>;

/// The model on candle's layer, and on packmat's.
fn load(file: &mut (impl Read + Seek)) -> Result<[Model; 2]> {
    let batch = |tokens: &[u32]| Tensor::new(tokens, &Device::Cpu)?.unsqueeze(0);
    let mut theirs = on_candle::ModelWeights::from_gguf(Content::read(file)?, file, &Device::Cpu)?;
    file.rewind()?;
    let mut ours = on_packmat::ModelWeights::from_gguf(Content::read(file)?, file, &Device::Cpu)?;
    Ok([
        Box::new(move |tokens, position| theirs.forward(&batch(tokens)?, position)),
        Box::new(move |tokens, position| ours.forward(&batch(tokens)?, position)),
    ])
}

/// Tokens per second, of the prompt and of generation.
fn speeds(model: &mut Model, tokens: &[u32]) -> Result<[f64; 2]> {
    let start = Instant::now();
    model(tokens, 0)?;
    let prompt = tokens.len() as f64 / start.elapsed().as_secs_f64();
    let start = Instant::now();
    for position in 0..GENERATED_TOKENS {
        model(&tokens[position..=position], position)?;
    }
    Ok([prompt, GENERATED_TOKENS as f64 / start.elapsed().as_secs_f64()])
}

/// The relative RMS of the difference between the two models' logits.
fn gap([theirs, ours]: &mut [Model; 2], tokens: &[u32]) -> Result<f32> {
    let norm = |values: &Tensor| values.sqr()?.sum_all()?.sqrt()?.to_scalar::<f32>();
    let expected = theirs(tokens, 0)?;
    Ok(norm(&(ours(tokens, 0)? - &expected)?)? / norm(&expected)?)
}

fn main() -> Result<()> {
    let Some(path) = std::env::args_os().nth(1) else { bail!("name a Llama model's GGUF file") };
    let mut models = load(&mut std::io::BufReader::new(std::fs::File::open(path)?))?;
    let tokens = Vec::from_iter((0..PROMPT_TOKENS as u32).map(|at| 300 + at * 7919 % 9000));
    println!("The logits differ by {:.4} of their size.", gap(&mut models, &tokens[..32])?);

    let mut best = [[0f64; 2]; 2];
    for _ in 0..TURNS {
        for (model, best) in models.iter_mut().zip(&mut best) {
            let speeds = speeds(model, &tokens)?;
            *best = [0, 1].map(|task| best[task].max(speeds[task]));
        }
    }
    for (task, name) in ["Prompt", "Generation"].into_iter().enumerate() {
        let [theirs, ours] = best.map(|speeds| speeds[task]);
        println!(
            "{name}: {ours:.1} tokens per second against {theirs:.1}, or {:.2} times as many.",
            ours / theirs
        );
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::io::Cursor;

    use candle_core::quantized::gguf_file::{Value, write};
    use candle_core::quantized::{GgmlDType, QTensor};

    use super::*;

    #[test]
    fn a_tiny_llama_has_candles_logits_within_the_error_of_int8() -> Result<()> {
        let counts =
            [("attention.head_count", 2), ("attention.head_count_kv", 2), ("block_count", 1)];
        let sizes = [("embedding_length", 64), ("rope.dimension_count", 32)];
        let settings = counts.into_iter().chain(sizes).map(|(key, value)| (key, Value::U32(value)));
        let settings = settings.chain([("attention.layer_norm_rms_epsilon", Value::F32(1e-5))]);
        let settings = Vec::from_iter(settings.map(|(key, value)| (format!("llama.{key}"), value)));

        let mut tensors = Vec::new();
        for name in ["output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"] {
            let ones = Tensor::ones(64, DType::F32, &Device::Cpu)?;
            tensors.push((format!("{name}.weight"), QTensor::quantize(&ones, GgmlDType::F32)?));
        }
        let layers =
            ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"];
        for name in
            layers.map(|name| format!("blk.0.{name}")).into_iter().chain(["token_embd".into()])
        {
            let values =
                (0..64 * 64).map(|at| 0.1 * ((at * (at + tensors.len()) % 9973) as f32).sin());
            let matrix = Tensor::from_iter(values, &Device::Cpu)?.reshape((64, 64))?;
            tensors.push((format!("{name}.weight"), QTensor::quantize(&matrix, GgmlDType::Q4_0)?));
        }

        let mut file = Cursor::new(Vec::new());
        let settings = Vec::from_iter(settings.iter().map(|(key, value)| (key.as_str(), value)));
        write(
            &mut file,
            &settings,
            &Vec::from_iter(tensors.iter().map(|(name, tensor)| (name.as_str(), tensor))),
        )?;
        file.rewind()?;
        let gap = gap(&mut load(&mut file)?, &[5, 17, 40, 3, 63])?;
        assert!(gap > 0.0, "both models ran on the same layer");
        assert!(gap < 0.02, "{gap}");
        Ok(())
    }
}
