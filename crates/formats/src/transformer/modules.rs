//! The modules of a layer, apart from its experts: their names in both worlds, and their shapes.

use super::Config;

/// A matrix or a norm of a layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "`names` has what everyone knows them by")]
pub enum Module {
    Query,
    Key,
    Value,
    Mix,
    Gate,
    Up,
    Down,
    BeforeAttention,
    QueryNorm,
    KeyNorm,
    AfterAttention,
    BeforeFeedForward,
    AfterFeedForward,
}

/// Where one layer has a module.
#[derive(Clone, Debug)]
pub struct Place {
    /// What comes before `.weight` in a checkpoint.
    pub hugging_face: String,
    /// The same in a GGUF file.
    pub gguf: String,
    /// That of the weights.
    pub shape: Vec<usize>,
    /// Whether there is a `.bias` too.
    pub has_bias: bool,
}

impl Module {
    /// In the order that GGUF files get.
    pub const MATRICES: [Self; 7] =
        [Self::Query, Self::Key, Self::Value, Self::Mix, Self::Gate, Self::Up, Self::Down];
    /// Likewise.
    pub const NORMS: [Self; 6] = [
        Self::BeforeAttention,
        Self::QueryNorm,
        Self::KeyNorm,
        Self::AfterAttention,
        Self::BeforeFeedForward,
        Self::AfterFeedForward,
    ];

    /// Hugging Face's name, and llama.cpp's.
    pub fn names(self, is_gemma: bool) -> [&'static str; 2] {
        match self {
            Self::Query => ["self_attn.q_proj", "attn_q"],
            Self::Key => ["self_attn.k_proj", "attn_k"],
            Self::Value => ["self_attn.v_proj", "attn_v"],
            Self::Mix => ["self_attn.o_proj", "attn_output"],
            Self::Gate => ["mlp.gate_proj", "ffn_gate"],
            Self::Up => ["mlp.up_proj", "ffn_up"],
            Self::Down => ["mlp.down_proj", "ffn_down"],
            Self::BeforeAttention => ["input_layernorm", "attn_norm"],
            Self::QueryNorm => ["self_attn.q_norm", "attn_q_norm"],
            Self::KeyNorm => ["self_attn.k_norm", "attn_k_norm"],
            Self::AfterAttention => ["post_attention_layernorm", "post_attention_norm"],
            Self::BeforeFeedForward if is_gemma => ["pre_feedforward_layernorm", "ffn_norm"],
            Self::BeforeFeedForward => ["post_attention_layernorm", "ffn_norm"],
            Self::AfterFeedForward => ["post_feedforward_layernorm", "post_ffw_norm"],
        }
    }
}

impl Config {
    /// There is none if the model lacks such a module.
    pub fn place(&self, layer: usize, module: Module) -> Option<Place> {
        let Self { architecture, model_dim, hidden_dim, head_dim, biases, .. } = *self;
        let [queries, keys] = [self.heads * head_dim, self.kv_heads * head_dim];
        let (shape, has_bias) = match module {
            Module::Gate | Module::Up | Module::Down if self.mixture.is_some() => return None,
            Module::QueryNorm | Module::KeyNorm if !architecture.has_head_norms => return None,
            Module::AfterAttention | Module::AfterFeedForward if !architecture.is_gemma => {
                return None;
            }
            Module::Query => (vec![queries, model_dim], biases.attention_inputs),
            Module::Key | Module::Value => (vec![keys, model_dim], biases.attention_inputs),
            Module::Mix => (vec![model_dim, queries], biases.attention_output),
            Module::Gate | Module::Up => (vec![hidden_dim, model_dim], biases.feed_forward),
            Module::Down => (vec![model_dim, hidden_dim], biases.feed_forward),
            Module::QueryNorm | Module::KeyNorm => (vec![head_dim], false),
            _ => (vec![model_dim], false),
        };
        let [hugging_face, gguf] = module.names(architecture.is_gemma);
        Some(Place {
            hugging_face: format!("model.layers.{layer}.{hugging_face}"),
            gguf: format!("blk.{layer}.{gguf}"),
            shape,
            has_bias,
        })
    }
}
