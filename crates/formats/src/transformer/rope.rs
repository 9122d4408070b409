//! Rotary position embeddings: each pair of a head's values turns with the position, at a
//! frequency of its own.

use std::f64::consts::TAU;
use std::sync::Arc;

use serde_json::Value;

/// Which values of a head turn together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RopePairs {
    /// Each of the first half, with its like in the second.
    Halves,
    /// Each even one with the next, as in the llama models of GGUF files.
    Neighbours,
}

/// How a layer encodes positions.
#[derive(Clone, Debug, PartialEq)]
pub struct Rope {
    /// The frequencies fall from 1 to nearly the inverse of this.
    pub base: f64,
    /// What is done to them for a longer context.
    pub scaling: Scaling,
}

/// A way to stretch the context.
#[derive(Clone, Debug, PartialEq)]
pub enum Scaling {
    /// The frequencies stay.
    None,
    /// All are divided by this.
    Linear(f64),
    /// The low ones are divided by the factor and the high ones stay, with a ramp between.
    Yarn {
        /// The divisor.
        factor: f64,
        /// The context that the model was first trained for.
        original_context: usize,
    },
    /// Each is divided by a number of its own.
    Divisors(Arc<[f32]>),
}

/// YaRN's ramp lies between the pairs that make so many turns in the original context.
const YARN_TURNS: [f64; 2] = [32.0, 1.0];

/// The settings that [`Scaling::parse`] takes into account, and one that changes nothing.
const KNOWN_SETTINGS: [&str; 17] = [
    "rope_type",
    "type",
    "rope_theta",
    "partial_rotary_factor",
    "factor",
    "original_max_position_embeddings",
    "low_freq_factor",
    "high_freq_factor",
    "beta_fast",
    "beta_slow",
    "attention_factor",
    "mscale",
    "mscale_all_dim",
    "truncate",
    "short_factor",
    "long_factor",
    "finetuned",
];

impl Rope {
    /// The angle that each pair turns by from one position to the next.
    pub fn frequencies(&self, head_dim: usize) -> Vec<f64> {
        let divisor = |pair: usize| match self.scaling {
            Scaling::None => 1.0,
            Scaling::Linear(factor) => factor,
            Scaling::Divisors(ref divisors) => divisors[pair].into(),
            Scaling::Yarn { factor, original_context } => {
                let [first, last] = YARN_TURNS.map(|turns| {
                    head_dim as f64 / 2.0 * (original_context as f64 / (turns * TAU)).log(self.base)
                });
                let first = first.floor().max(0.0);
                let last = last.ceil().min(head_dim as f64 - 1.0);
                let ramp = ((pair as f64 - first) / (last - first).max(1e-3)).clamp(0.0, 1.0);
                (1.0 - ramp + ramp / factor).recip()
            }
        };
        (0..head_dim / 2)
            .map(|pair| plain_frequency(self.base, head_dim, pair) / divisor(pair))
            .collect()
    }

    /// What the turned queries and keys are multiplied by.
    pub fn gain(&self) -> f64 {
        match self.scaling {
            Scaling::Yarn { factor, .. } => 1.0 + 0.1 * factor.max(1.0).ln(),
            _ => 1.0,
        }
    }
}

fn plain_frequency(base: f64, head_dim: usize, pair: usize) -> f64 {
    base.powf(-2.0 * pair as f64 / head_dim as f64)
}

impl Scaling {
    /// From the object `rope_scaling` or `rope_parameters`, if all that it sets is implemented.
    pub(crate) fn parse(
        settings: &Value,
        base: f64,
        head_dim: usize,
        context: usize,
    ) -> Option<Self> {
        if settings.is_null() {
            return Some(Self::None);
        }
        let kind = match [&settings["rope_type"], &settings["type"]]
            .into_iter()
            .find(|kind| !kind.is_null())
        {
            Some(kind) => Some(kind.as_str()?),
            None => None,
        };
        let positive = |name: &str| settings[name].as_f64().filter(|&number| number > 0.0);
        let is_usual =
            |name: &str, usual: f64| settings[name].is_null() || positive(name) == Some(usual);
        let is_known =
            |(name, value): (&String, &Value)| value.is_null() || KNOWN_SETTINGS.contains(&&**name);
        if !settings.as_object()?.iter().all(is_known) || !is_usual("partial_rotary_factor", 1.0) {
            return None;
        }
        let original_context =
            positive("original_max_position_embeddings").unwrap_or(context as f64);
        match kind {
            Some("default") => Some(Self::None),
            None => settings["factor"].as_f64().is_none().then_some(Self::None),
            Some("linear") => positive("factor").map(Self::Linear),
            Some("yarn") => {
                let is_plain = is_usual("beta_fast", YARN_TURNS[0])
                    && is_usual("beta_slow", YARN_TURNS[1])
                    && ["attention_factor", "mscale", "mscale_all_dim"]
                        .iter()
                        .all(|name| settings[name].is_null())
                    && settings.get("truncate").is_none_or(|truncate| truncate == true);
                let factor = positive("factor").filter(|_| is_plain)?;
                Some(Self::Yarn { factor, original_context: original_context as usize })
            }
            Some("llama3") => {
                let factor = positive("factor")?;
                let low = positive("low_freq_factor")?;
                let high = positive("high_freq_factor").filter(|&high| high >= low)?;
                let divisor = |pair| {
                    let turns = original_context * plain_frequency(base, head_dim, pair) / TAU;
                    let kept =
                        ((turns - low) / (high - low).max(f64::MIN_POSITIVE)).clamp(0.0, 1.0);
                    ((1.0 - kept) / factor + kept).recip() as f32
                };
                Some(Self::Divisors((0..head_dim / 2).map(divisor).collect()))
            }
            // Only where it treats all lengths alike.
            Some("longrope") => {
                let divisors: Vec<f32> =
                    serde_json::from_value(settings["short_factor"].clone()).ok()?;
                let is_plain = settings["short_factor"] == settings["long_factor"]
                    && positive("attention_factor") == Some(1.0)
                    && divisors.len() == head_dim / 2
                    && divisors.iter().all(|&divisor| divisor > 0.0);
                is_plain.then(|| Self::Divisors(divisors.into()))
            }
            Some(_) => None,
        }
    }
}
