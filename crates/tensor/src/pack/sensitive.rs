//! Telling the tensors that must stay exact from the weight matrices.
//!
//! A weight matrix bears rounding because its products add up many errors, which mostly cancel.
//! These tensors are added to activations, scale them or choose among experts, and they are too
//! small to be worth the harm.

use std::fmt;

use crate::Entry;
use crate::pieces::ranges;

/// What a float tensor is taken for, if [`pack`](crate::pack) keeps it exactly by default.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Sensitive {
    /// At most one side is longer than 1.
    Vector,
    /// A leading side of 1 spreads it over a batch: class tokens, positions or a mask.
    Broadcast,
    /// Filters that each see one channel, and so have only a few weights.
    DepthwiseFilter,
    /// Its values have only one sign: a mask, scales or decay rates.
    OneSigned,
    /// It chooses among experts.
    Router,
    /// Biases, or a table of them.
    Bias,
    /// Scales or zero points, of a quantization scheme or of a norm.
    Scale,
    /// The decay or the skip connection of a state-space layer.
    StateSpace,
    /// Learned tokens or masks.
    Token,
    /// It belongs to a model of llama.cpp, which never quantizes a tensor of its name.
    KeptByLlamaCpp,
}

impl fmt::Display for Sensitive {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Vector => "vector",
            Self::Broadcast => "broadcast",
            Self::DepthwiseFilter => "depthwise filter",
            Self::OneSigned => "one-signed",
            Self::Router => "router",
            Self::Bias => "bias",
            Self::Scale => "scale",
            Self::StateSpace => "state-space",
            Self::Token => "token",
            Self::KeptByLlamaCpp => "kept by llama.cpp",
        })
    }
}

/// The most experts or learned tokens. A larger `gate` is that of a gated feed-forward layer.
const FEW: usize = 512;
/// A depthwise filter of 7×7 still counts.
const MOST_TAPS: usize = 64;
/// A mask of 8,192 positions. Anything larger is not small, whatever its values are.
const MOST_ONE_SIGNED: usize = 1 << 26;
const STATE_SPACE_NAMES: [&str; 9] =
    ["a", "a_log", "a_logs", "a_imag", "log_a_real", "d", "log_dt", "dt", "time_first"];

/// What frameworks call the matrix of a module.
const MATRIX_NAMES: [&str; 2] = ["weight", "kernel"];

/// What the rules look at.
struct Clues<'a> {
    entry: &'a Entry,
    /// The name in lower case, without a final `weight` or `kernel`.
    path: &'a str,
    /// The last part of that.
    leaf: &'a str,
}

type Rule = fn(&Clues<'_>) -> bool;

/// The first that applies decides. docs/command.md shows this table.
const RULES: [(Sensitive, Rule); 9] = [
    (Sensitive::Vector, |clues| clues.entry.shape.is_vector()),
    (Sensitive::Broadcast, |clues| matches!(clues.entry.shape[..], [1, _, _, ..])),
    (Sensitive::DepthwiseFilter, |clues| match &clues.entry.shape[..] {
        [_, 1, taps @ ..] => taps.iter().product::<usize>() <= MOST_TAPS,
        _ => false,
    }),
    (Sensitive::Router, |clues| {
        let few = clues.entry.shape.len() == 2 && clues.entry.shape.iter().any(|&side| side <= FEW);
        clues.path.contains("router")
            || few && ["gate", "gating", "w_gate", "wg", "ffn_gate_inp"].contains(&clues.leaf)
    }),
    (Sensitive::Bias, |clues| clues.leaf.contains("bias") || clues.leaf.starts_with("rel_pos")),
    (Sensitive::Scale, |clues| {
        clues.has_word(&["scale", "scales", "zero", "zeros", "absmax"])
            || clues.leaf.ends_with("norm")
    }),
    (Sensitive::StateSpace, |clues| {
        let in_a_module = clues.leaf != clues.path;
        in_a_module && STATE_SPACE_NAMES.contains(&clues.leaf)
            || clues.has_word(&["decay", "faaaa"])
    }),
    (Sensitive::Token, |clues| {
        let [rows, _] = clues.entry.shape.rows_and_cols();
        let is_token = clues.has_word(&["token", "tokens", "mask"]) && !clues.leaf.contains("emb");
        (is_token || clues.has_word(&["prompt"])) && rows <= FEW
    }),
    (Sensitive::OneSigned, |clues| is_one_signed(clues.entry)),
];

impl Clues<'_> {
    fn has_word(&self, words: &[&str]) -> bool {
        self.leaf.split('_').any(|word| words.contains(&word))
    }
}

impl Sensitive {
    /// `entry` must hold real numbers.
    pub(super) fn of(entry: &Entry) -> Option<Self> {
        let name = entry.name.to_ascii_lowercase();
        let name = own_name(&name);
        let path = name.rsplit_once(['.', '/']).filter(|(_, last)| MATRIX_NAMES.contains(last));
        let path = path.map_or(name, |(module, _)| module);
        let leaf = path.rsplit('.').next().unwrap_or(path);
        let clues = Clues { entry, path, leaf };
        RULES.iter().find(|(_, applies)| applies(&clues)).map(|&(kind, _)| kind)
    }
}

/// `name` without the folders that it may start with. JAX and Keras also put `/` between modules,
/// and then the last of those is what tells a matrix's role.
pub(super) fn own_name(name: &str) -> &str {
    let mut parts = name.rsplit('/');
    match (parts.next(), parts.next()) {
        (Some(last), Some(module)) if MATRIX_NAMES.contains(&last) => {
            &name[name.len() - last.len() - module.len() - 1..]
        }
        (last, _) => last.unwrap_or(name),
    }
}

/// Whether the values vary, but never change sign. Of a weight matrix, this reads only the start.
fn is_one_signed(entry: &Entry) -> bool {
    let mut buffer = [0.0; 1024];
    let mut least = f32::INFINITY;
    let mut greatest = f32::NEG_INFINITY;
    let still_possible = |range: std::ops::Range<usize>| {
        let values = &mut buffer[..range.len()];
        // What cannot be read or is no number is left to the encoder, which says so. Masks hold -∞.
        if entry.read_f32(range.start, values).is_err()
            || !values.iter().all(|&x| x < f32::INFINITY)
        {
            return false;
        }
        least = values.iter().copied().fold(least, f32::min);
        greatest = values.iter().copied().fold(greatest, f32::max);
        least >= 0.0 || greatest <= 0.0
    };
    let count = entry.shape.count();
    count <= MOST_ONE_SIGNED && ranges(count, 1024).all(still_possible) && least < greatest
}
