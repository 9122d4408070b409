//! How a byte-level tokenizer cuts a text into words. GGUF has only a name for that, and llama.cpp
//! has the rules built in. These are the ones whose rules packmat knows.

use serde_json::{Value, json};

use super::from_json::steps;

/// One step of a pre-tokenizer. Each cuts up the pieces that those before it left.
#[derive(Clone, Copy)]
enum Step {
    /// Each digit becomes a piece.
    Digits,
    /// Each match of a pattern does, which is these parts one after another.
    Pattern(&'static [&'static str]),
    /// GPT-2's pattern, which the byte-level step has built in. It comes last.
    Gpt2,
}

pub(super) struct Splitting {
    /// The first is the one that is written.
    pub(super) names: &'static [&'static str],
    steps: &'static [Step],
    /// Whether a word that is a token stays whole, whatever the merges would make of it.
    pub(super) ignores_merges: bool,
    /// Whether the models that split so also compose their text's accents first.
    pub(super) normalizes: bool,
    /// Whether a text gets the start token unless the file says otherwise.
    pub(super) adds_start: bool,
}

const PLAIN: Splitting = Splitting {
    names: &[],
    steps: &[],
    ignores_merges: false,
    normalizes: false,
    adds_start: false,
};

/// The alternatives that several patterns share.
const CONTRACTIONS: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|";
const WORDS: &str = r"[^\r\n\p{L}\p{N}]?\p{L}+|";
const MARKS: &str = r" ?[^\s\p{L}\p{N}]+[\r\n]*|";
const SPACES: &str = r"\s*[\r\n]+|\s+(?!\S)|\s+";
const THREE_DIGITS: Step = Step::Pattern(&[CONTRACTIONS, WORDS, r"\p{N}{1,3}|", MARKS, SPACES]);
const LINE_ENDS: Step = Step::Pattern(&["[\r\n]"]);
/// DeepSeek's range for Chinese, Japanese and Korean, which takes in most scripts of India too.
const EASTERN_SCRIPTS: Step =
    Step::Pattern(&["[\u{4E00}-\u{9FA5}\u{800}-\u{4E00}\u{AC00}-\u{D7FF}]+"]);
/// The letters that have cases, as DeepSeek's first tokenizer lists them.
const CASED_LETTERS: &str = "\
    A-Za-z\u{B5}\u{C0}-\u{D6}\u{D8}-\u{F6}\u{F8}-\u{1BA}\u{1BC}-\u{1BF}\u{1C4}-\u{293}\
    \u{295}-\u{2AF}\u{370}-\u{373}\u{376}\u{377}\u{37B}-\u{37D}\u{37F}\u{386}\u{388}-\u{38A}\
    \u{38C}\u{38E}-\u{3A1}\u{3A3}-\u{3F5}\u{3F7}-\u{481}\u{48A}-\u{52F}\u{531}-\u{556}\
    \u{10A0}-\u{10C5}\u{13A0}-\u{13F5}\u{13F8}-\u{13FD}\u{1C90}-\u{1CBA}\u{1CBD}-\u{1CBF}\
    \u{1D00}-\u{1D2B}\u{1D6B}-\u{1D77}\u{1D79}-\u{1D9A}\u{1E00}-\u{1F15}\u{1F18}-\u{1F1D}\
    \u{1F20}-\u{1F45}\u{1F48}-\u{1F4D}\u{1F50}-\u{1F57}\u{1F59}\u{1F5B}\u{1F5D}\
    \u{1F5F}-\u{1F7D}\u{1F80}-\u{1FB4}\u{1FB6}-\u{1FBC}\u{1FBE}\u{1FC2}-\u{1FC4}\
    \u{1FC6}-\u{1FCC}\u{1FD0}-\u{1FD3}\u{1FD6}-\u{1FDB}\u{1FE0}-\u{1FEC}\u{1FF2}-\u{1FF4}\
    \u{1FF6}-\u{1FFC}\u{2102}\u{2107}\u{210A}-\u{2113}\u{2115}\u{2119}-\u{211D}\u{2124}\
    \u{2126}\u{2128}\u{212A}-\u{212D}\u{212F}-\u{2134}\u{2139}\u{213C}-\u{213F}\
    \u{2145}-\u{2149}\u{214E}\u{2183}\u{2184}\u{2C00}-\u{2C7B}\u{2C7E}-\u{2CE4}\
    \u{2CEB}-\u{2CEE}\u{2CF2}\u{2CF3}\u{A640}-\u{A66D}\u{A680}-\u{A69B}\u{A722}-\u{A76F}\
    \u{A771}-\u{A787}\u{A78B}-\u{A78E}\u{AB70}-\u{ABBF}\u{FB00}-\u{FB06}\u{FB13}-\u{FB17}\
    \u{FF21}-\u{FF3A}\u{FF41}-\u{FF5A}\u{10400}-\u{1044F}\u{104B0}-\u{104D3}\
    \u{104D8}-\u{104FB}\u{10C80}-\u{10CB2}\u{10CC0}-\u{10CF2}\u{118A0}-\u{118DF}\
    \u{1E900}-\u{1E943}";

static SPLITTINGS: [Splitting; 9] = [
    Splitting {
        names: &["gpt-2", "phi-2", "mpt", "olmo", "jais", "exaone4"],
        steps: &[Step::Gpt2],
        ..PLAIN
    },
    Splitting {
        names: &["smollm", "starcoder", "refact", "command-r", "codeshell", "exaone", "minerva-7b"],
        steps: &[Step::Digits, Step::Gpt2],
        ..PLAIN
    },
    Splitting {
        names: &["qwen2", "deepseek-r1-qwen", "stablelm2", "megrez"],
        steps: &[Step::Pattern(&[CONTRACTIONS, WORDS, r"\p{N}|", MARKS, SPACES])],
        normalizes: true,
        ..PLAIN
    },
    // llama.cpp's tests of this vocabulary demand that accents stay apart.
    Splitting {
        names: &["qwen35"],
        steps: &[Step::Pattern(&[
            CONTRACTIONS,
            r"[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|",
            SPACES,
        ])],
        ..PLAIN
    },
    Splitting {
        names: &["llama-bpe", "llama3", "llama-v3", "falcon3"],
        steps: &[THREE_DIGITS],
        ignores_merges: true,
        adds_start: true,
        ..PLAIN
    },
    Splitting { names: &["dbrx", "smaug-bpe"], steps: &[THREE_DIGITS], ..PLAIN },
    Splitting {
        names: &["tekken", "pixtral"],
        steps: &[Step::Pattern(&[
            r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|",
            r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|",
            r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|",
            SPACES,
        ])],
        ignores_merges: true,
        adds_start: true,
        ..PLAIN
    },
    Splitting {
        names: &["deepseek-coder"],
        steps: &[
            LINE_ENDS,
            Step::Pattern(&[r"\s?\p{L}+"]),
            Step::Pattern(&[r"\s?\p{P}+"]),
            EASTERN_SCRIPTS,
            Step::Digits,
        ],
        ..PLAIN
    },
    Splitting {
        names: &["deepseek-llm"],
        steps: &[
            LINE_ENDS,
            Step::Pattern(&[r"\s?[", CASED_LETTERS, "]+"]),
            Step::Pattern(&[
                "\\s?[!-/:-~\u{FF01}-\u{FF0F}\u{FF1A}-\u{FF5E}\u{2018}-\u{201F}\u{3000}-\u{3002}]+",
            ]),
            Step::Pattern(&[r"\s+$"]),
            EASTERN_SCRIPTS,
            Step::Digits,
        ],
        ..PLAIN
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
        let as_json = |step: &Step| match step {
            Step::Digits => json!({ "type": "Digits", "individual_digits": true }),
            Step::Pattern(parts) => {
                let pattern = json!({ "Regex": parts.concat() });
                json!({ "type": "Split", "pattern": pattern, "behavior": "Isolated", "invert": false })
            }
            Step::Gpt2 => byte_level(true),
        };
        let mut steps = Vec::from_iter(self.steps.iter().map(as_json));
        match self.steps {
            [Step::Gpt2] => return byte_level(true),
            [.., Step::Gpt2] => {}
            _ => steps.push(byte_level(false)),
        }
        json!({ "type": "Sequence", "pretokenizers": steps })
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
