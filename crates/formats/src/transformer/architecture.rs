//! The table of architectures. Reading a config, converting a model and running it all follow its rows.

use serde_json::Value;

use super::RopePairs;

/// All that tells one kind of model from the others.
#[derive(Debug, PartialEq)]
pub struct Architecture {
    /// Its name in `config.json`.
    pub model_type: &'static str,
    /// Its class in Transformers.
    pub class: &'static str,
    /// Its name in llama.cpp, if it can be converted. That also starts the keys of its settings.
    pub gguf_name: Option<&'static str>,
    /// The order that llama.cpp has the rows of its queries and keys in.
    pub gguf_pairs: RopePairs,
    /// Whether it scales its embedding, uses GELU, has norms after attention and after the feed-forward
    /// network too, and stores each norm as its difference from 1.
    pub is_gemma: bool,
    /// Whether each head of queries and keys goes through a norm.
    pub has_head_norms: bool,
    /// Whether Granite's four settings scale its embedding, scores, residuals and logits.
    pub has_multipliers: bool,
    /// Which products may have a bias.
    pub biases: BiasRule,
    /// Which layers have a window, unless the config lists them.
    pub windows: WindowRule,
    /// How its checkpoints hold its experts, if it has any.
    pub experts: Option<ExpertNames>,
    /// What Transformers assumes where the config is silent.
    pub usual: Defaults,
}

/// Which products may have a bias.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BiasRule {
    /// None.
    Never,
    /// Always those that give the queries, the keys and the values, and no others.
    AttentionInputs,
    /// Those of attention, by `attention_bias`.
    Attention,
    /// Those, and by `mlp_bias` those of the feed-forward network.
    All,
}

/// Which layers have a window.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WindowRule {
    /// None, whatever the config says.
    Never,
    /// All, unless `sliding_window` is null.
    UnlessNull,
    /// All, if `sliding_window` is a number.
    IfGiven,
    /// All, under `use_sliding_window`.
    IfSwitchedOn,
    /// Under `use_sliding_window`, those from `max_window_layers` on.
    FromLayer,
    /// The even ones.
    Alternating,
    /// All but the last of each `sliding_window_pattern`. They have a rope of their own.
    Pattern,
}

/// The names of a layer's experts, and of their settings.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ExpertNames {
    /// The module that holds them.
    pub block: &'static str,
    /// The router's module, within that.
    pub router: &'static str,
    /// Their matrices, within that.
    pub matrices: ExpertMatrices,
    /// Whether they have Qwen's settings: a width of their own, and weights that need not add up to 1.
    pub has_qwen_settings: bool,
}

/// How the published checkpoints of an architecture hold the matrices of its experts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ExpertMatrices {
    /// Each is a tensor, in the module `experts.N`. These are the names of the gate, up and down matrices.
    Apart([&'static str; 3]),
    /// One stack has each expert's gate rows and then its up rows, and another the down matrices.
    Fused([&'static str; 2]),
}

/// Settings that a config may leave out. The sizes are given only where published configs lack them.
#[derive(Debug, PartialEq)]
#[allow(missing_docs, reason = "the fields are those of `Config`")]
pub struct Defaults {
    pub vocabulary: Option<usize>,
    pub layers: Option<usize>,
    pub model_dim: Option<usize>,
    pub hidden_dim: Option<usize>,
    pub heads: Option<usize>,
    pub kv_heads: Option<usize>,
    pub head_dim: Option<usize>,
    pub context: usize,
    pub rope_base: f64,
    pub epsilon: f32,
    /// Without one here, the architecture has none at all.
    pub attention_cap: Option<f32>,
    pub logit_cap: Option<f32>,
    pub experts_per_token: usize,
}

const USUAL: Defaults = Defaults {
    vocabulary: None,
    layers: None,
    model_dim: None,
    hidden_dim: None,
    heads: None,
    kv_heads: None,
    head_dim: None,
    context: 2048,
    rope_base: 1e4,
    epsilon: 1e-6,
    attention_cap: None,
    logit_cap: None,
    experts_per_token: 2,
};

const LLAMA: Architecture = Architecture {
    model_type: "llama",
    class: "LlamaForCausalLM",
    gguf_name: Some("llama"),
    gguf_pairs: RopePairs::Neighbours,
    is_gemma: false,
    has_head_norms: false,
    has_multipliers: false,
    biases: BiasRule::All,
    windows: WindowRule::Never,
    experts: None,
    usual: USUAL,
};
const MISTRAL: Architecture = Architecture {
    model_type: "mistral",
    class: "MistralForCausalLM",
    windows: WindowRule::UnlessNull,
    ..LLAMA
};
const MIXTRAL: Architecture = Architecture {
    model_type: "mixtral",
    class: "MixtralForCausalLM",
    biases: BiasRule::Never,
    windows: WindowRule::IfGiven,
    experts: Some(ExpertNames {
        block: "block_sparse_moe",
        router: "gate",
        matrices: ExpertMatrices::Apart(["w1", "w3", "w2"]),
        has_qwen_settings: false,
    }),
    usual: Defaults { kv_heads: Some(8), context: 131_072, rope_base: 1e6, epsilon: 1e-5, ..USUAL },
    ..LLAMA
};
const QWEN2: Architecture = Architecture {
    model_type: "qwen2",
    class: "Qwen2ForCausalLM",
    gguf_name: Some("qwen2"),
    gguf_pairs: RopePairs::Halves,
    biases: BiasRule::AttentionInputs,
    windows: WindowRule::FromLayer,
    ..LLAMA
};
const QWEN3: Architecture = Architecture {
    model_type: "qwen3",
    class: "Qwen3ForCausalLM",
    gguf_name: Some("qwen3"),
    has_head_norms: true,
    biases: BiasRule::Attention,
    usual: Defaults { head_dim: Some(128), ..USUAL },
    ..QWEN2
};
const QWEN3_MOE: Architecture = Architecture {
    model_type: "qwen3_moe",
    class: "Qwen3MoeForCausalLM",
    gguf_name: Some("qwen3moe"),
    windows: WindowRule::IfSwitchedOn,
    experts: Some(ExpertNames {
        block: "mlp",
        router: "gate",
        matrices: ExpertMatrices::Apart(["gate_proj", "up_proj", "down_proj"]),
        has_qwen_settings: true,
    }),
    usual: Defaults { kv_heads: Some(4), context: 32_768, experts_per_token: 8, ..USUAL },
    ..QWEN3
};
const GRANITE: Architecture = Architecture {
    model_type: "granite",
    class: "GraniteForCausalLM",
    gguf_name: Some("granite"),
    has_multipliers: true,
    ..LLAMA
};
const GRANITE_MOE: Architecture = Architecture {
    model_type: "granitemoe",
    class: "GraniteMoeForCausalLM",
    gguf_name: Some("granitemoe"),
    biases: BiasRule::Attention,
    experts: Some(ExpertNames {
        block: "block_sparse_moe",
        router: "router.layer",
        matrices: ExpertMatrices::Fused(["input_linear.weight", "output_linear.weight"]),
        has_qwen_settings: false,
    }),
    ..GRANITE
};
const OF_GEMMA: Defaults = Defaults {
    layers: Some(26),
    model_dim: Some(2304),
    hidden_dim: Some(9216),
    heads: Some(8),
    kv_heads: Some(4),
    head_dim: Some(256),
    ..USUAL
};
const GEMMA2: Architecture = Architecture {
    model_type: "gemma2",
    class: "Gemma2ForCausalLM",
    gguf_name: None,
    gguf_pairs: RopePairs::Halves,
    is_gemma: true,
    biases: BiasRule::Attention,
    windows: WindowRule::Alternating,
    usual: Defaults {
        vocabulary: Some(256_000),
        context: 8192,
        attention_cap: Some(50.0),
        logit_cap: Some(30.0),
        ..OF_GEMMA
    },
    ..LLAMA
};
const GEMMA3: Architecture = Architecture {
    model_type: "gemma3_text",
    class: "Gemma3ForCausalLM",
    gguf_name: Some("gemma3"),
    has_head_norms: true,
    windows: WindowRule::Pattern,
    usual: Defaults { vocabulary: Some(262_208), context: 131_072, rope_base: 1e6, ..OF_GEMMA },
    ..GEMMA2
};

impl Architecture {
    /// Of those that share a name in llama.cpp, a file is taken for the first that fits it.
    pub const ALL: [&'static Self; 10] = [
        &LLAMA,
        &MISTRAL,
        &MIXTRAL,
        &QWEN2,
        &QWEN3,
        &QWEN3_MOE,
        &GRANITE,
        &GRANITE_MOE,
        &GEMMA2,
        &GEMMA3,
    ];
    /// The two that gemma.cpp has too.
    pub const GEMMAS: [&'static Self; 2] = [&GEMMA2, &GEMMA3];

    /// The one that a config names. A Gemma 3 that also sees images counts as its text model.
    pub fn of_model_type(model_type: &Value) -> Option<&'static Self> {
        let found = Self::ALL.into_iter().find(|known| model_type == known.model_type);
        found.or((model_type == "gemma3").then_some(&GEMMA3))
    }
}
