//! llama.cpp's speed of generation, on the weights of a packed Llama model.

use std::ffi::{CString, c_char, c_void};
use std::path::Path;

use packmat_tensor::Store;
use serde_json::{Value, json};

use crate::shim::Fork;

type NewFile = unsafe extern "C" fn() -> *mut c_void;
type SetSize = unsafe extern "C" fn(file: *mut c_void, key: *const c_char, value: u32);
type AddTensor = unsafe extern "C" fn(
    file: *mut c_void,
    name: *const c_char,
    values: *const f32,
    rows: usize,
    cols: usize,
);
type WriteFiles = unsafe extern "C" fn(
    file: *mut c_void,
    f32_path: *const c_char,
    q8_path: *const c_char,
    q4_path: *const c_char,
) -> bool;
type Generate = unsafe extern "C" fn(path: *const c_char, steps: i32, threads: i32) -> f64;

const SIZES: [(&str, &str); 7] = [
    ("llama.vocab_size", "vocab_size"),
    ("llama.context_length", "max_position_embeddings"),
    ("llama.embedding_length", "hidden_size"),
    ("llama.block_count", "num_hidden_layers"),
    ("llama.feed_forward_length", "intermediate_size"),
    ("llama.attention.head_count", "num_attention_heads"),
    ("llama.attention.head_count_kv", "num_key_value_heads"),
];

const RENAMES: [(&str, &str); 12] = [
    ("model.embed_tokens", "token_embd"),
    ("model.norm", "output_norm"),
    ("model.layers", "blk"),
    ("input_layernorm", "attn_norm"),
    ("post_attention_layernorm", "ffn_norm"),
    ("self_attn.q_proj", "attn_q"),
    ("self_attn.k_proj", "attn_k"),
    ("self_attn.v_proj", "attn_v"),
    ("self_attn.o_proj", "attn_output"),
    ("mlp.gate_proj", "ffn_gate"),
    ("mlp.up_proj", "ffn_up"),
    ("mlp.down_proj", "ffn_down"),
];

/// The GGUF files are only timed, so they lack the tokenizer and llama.cpp's order of query rows.
pub fn llama_cpp(model: &Path) {
    let text = |text: &str| CString::new(text).unwrap();
    let shim = Fork::Llama.load();
    let store = Store::open(model).unwrap();
    let config: Value =
        serde_json::from_slice(&store.file("config.json").unwrap().unwrap()).unwrap();
    let values: Vec<Vec<f32>> =
        store.entries().iter().map(|entry| entry.to_f32().unwrap()).collect();
    let folder = tempfile::tempdir().unwrap();
    let paths =
        ["f32", "Q8_0", "Q4_0"].map(|name| text(folder.path().join(name).to_str().unwrap()));
    // SAFETY: each tensor's values match its shape, and they outlive the writing of the file.
    unsafe {
        let set_size = shim.function::<SetSize>("shim_gguf_size");
        let add_tensor = shim.function::<AddTensor>("shim_gguf_tensor");
        let write = shim.function::<WriteFiles>("shim_gguf_write");
        let file = shim.function::<NewFile>("shim_gguf")();
        for (key, name) in SIZES {
            set_size(file, text(key).as_ptr(), config[name].as_u64().unwrap() as u32);
        }
        for (entry, values) in store.entries().iter().zip(&values) {
            let name = RENAMES
                .iter()
                .fold(entry.name().to_owned(), |name, (from, to)| name.replace(from, to));
            let [rows, cols] = entry.shape().rows_and_cols();
            add_tensor(file, text(&name).as_ptr(), values.as_ptr(), rows, cols);
        }
        assert!(write(file, paths[0].as_ptr(), paths[1].as_ptr(), paths[2].as_ptr()));
    }
    for (kind, path) in ["Q8_0", "Q4_0"].into_iter().zip(&paths[1..]) {
        // SAFETY: the path ends in NUL.
        let generate = |threads| unsafe {
            shim.function::<Generate>("shim_generate")(path.as_ptr(), 64, threads)
        };
        let best = |threads| generate(threads).max(generate(threads));
        println!("{}", json!({ "kind": kind, "tokens_per_second": [best(1), best(2)] }));
    }
}
