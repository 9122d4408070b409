//! How a byte-level tokenizer cuts a text into words. GGUF has only a name for that, and llama.cpp
//! has the rules built in. These are the ones whose rules packmat knows.

use serde_json::{Value, json};

use super::from_json::steps;

#[derive(Clone, Copy)]
enum Rule {
    /// GPT-2's, which the byte-level step has built in.
    Gpt2,
    /// The same, after each digit has been cut off.
    DigitsThenGpt2,
    /// The pattern of later models, with this for a run of digits.
    Pattern(&'static str),
}

pub(super) struct Splitting {
    /// The first is the one that is written.
    pub(super) names: &'static [&'static str],
    rule: Rule,
    /// Whether a word that is a token stays whole, whatever the merges would make of it.
    pub(super) ignores_merges: bool,
}

static SPLITTINGS: [Splitting; 5] = [
    Splitting {
        names: &["gpt-2", "phi-2", "mpt", "olmo", "jais", "exaone4"],
        rule: Rule::Gpt2,
        ignores_merges: false,
    },
    Splitting {
        names: &["smollm", "starcoder", "refact", "command-r", "codeshell", "exaone", "minerva-7b"],
        rule: Rule::DigitsThenGpt2,
        ignores_merges: false,
    },
    Splitting {
        names: &["qwen2", "deepseek-r1-qwen", "stablelm2", "megrez"],
        rule: Rule::Pattern(r"\p{N}"),
        ignores_merges: false,
    },
    Splitting {
        names: &["llama-bpe", "llama3", "llama-v3", "falcon3"],
        rule: Rule::Pattern(r"\p{N}{1,3}"),
        ignores_merges: true,
    },
    Splitting {
        names: &["dbrx", "smaug-bpe"],
        rule: Rule::Pattern(r"\p{N}{1,3}"),
        ignores_merges: false,
    },
];

pub(super) fn byte_level(use_regex: bool) -> Value {
    json!({ "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": use_regex })
}

impl Splitting {
    pub(super) fn named(name: &str) -> Option<&'static Self> {
        SPLITTINGS.iter().find(|splitting| splitting.names.contains(&name))
    }

    /// That of a tokenizer.json.
    pub(super) fn of(tokenizer: &Value) -> Option<&'static Self> {
        SPLITTINGS.iter().find(|splitting| {
            plain_steps(&splitting.pre_tokenizer()) == plain_steps(&tokenizer["pre_tokenizer"])
                && splitting.ignores_merges == (tokenizer["model"]["ignore_merges"] == true)
        })
    }

    pub(super) fn pre_tokenizer(&self) -> Value {
        let steps = match self.rule {
            Rule::Gpt2 => return byte_level(true),
            Rule::DigitsThenGpt2 => {
                [json!({ "type": "Digits", "individual_digits": true }), byte_level(true)]
            }
            Rule::Pattern(digits) => {
                let words = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+";
                let others = r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
                let pattern = json!({ "Regex": format!("{words}|{digits}|{others}") });
                let split = json!({ "type": "Split", "pattern": pattern, "behavior": "Isolated", "invert": false });
                [split, byte_level(false)]
            }
        };
        json!({ "type": "Sequence", "pretokenizers": steps })
    }

    /// Whether the models that split so also compose their text's accents first.
    pub(super) fn normalizes(&self) -> bool {
        self.names[0] == "qwen2"
    }

    /// Whether a text gets the start token unless the file says otherwise.
    pub(super) fn adds_start(&self) -> bool {
        self.names[0] == "llama-bpe"
    }
}

/// The steps of a pre-tokenizer, without what does not change the tokens.
fn plain_steps(pre_tokenizer: &Value) -> Vec<Value> {
    let plain = |step: &Value| match step["type"].as_str() {
        Some("ByteLevel") if step["add_prefix_space"] == false => {
            byte_level(step["use_regex"] != false)
        }
        _ => step.clone(),
    };
    steps(pre_tokenizer, "pretokenizers").iter().map(plain).collect()
}
