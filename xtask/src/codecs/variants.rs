//! The ways in which the model is packed and run.

use super::report::Family;

pub(super) const BASELINE: &str = "exact.sbs";
pub(super) const STATISTICS: &str = "statistics.safetensors";

#[derive(Clone, Copy)]
pub(super) enum Precision {
    Exact,
    Int8,
}

impl Precision {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Exact => "exact",
            Self::Int8 => "int8",
        }
    }
}

pub(super) struct Variant {
    pub(super) label: &'static str,
    /// The flags of `pack` that choose the codec.
    choice: &'static str,
    calibrated: bool,
    pub(super) precision: Precision,
    pub(super) family: Family,
}

pub(super) const VARIANTS: [Variant; 12] = [
    Variant::plain("bf16, exact", "--codec bf16").exact(),
    Variant::plain("i8, exact", "--codec i8").exact(),
    Variant::plain("i8", "--codec i8").charted(Family::Streams),
    Variant::plain("sfp", "--codec sfp"),
    Variant::plain("nuq, uncalibrated", "--codec nuq"),
    Variant::calibrated("nuq", "--codec nuq").charted(Family::Streams),
    Variant::calibrated("tcq5", "--codec tcq5").charted(Family::Trellis),
    Variant::plain("tcq4, uncalibrated", "--codec tcq4"),
    Variant::calibrated("tcq4", "--codec tcq4").charted(Family::Trellis),
    Variant::calibrated("--bits 4.1", "--bits 4.1"),
    Variant::calibrated("tcq3", "--codec tcq3").charted(Family::Trellis),
    Variant::calibrated("tcq2", "--codec tcq2").charted(Family::Trellis),
];

impl Variant {
    const fn plain(label: &'static str, choice: &'static str) -> Self {
        let precision = Precision::Int8;
        let family = Family::Uncharted;
        Self { label, choice, calibrated: false, precision, family }
    }

    const fn calibrated(label: &'static str, choice: &'static str) -> Self {
        Self { calibrated: true, ..Self::plain(label, choice) }
    }

    const fn exact(self) -> Self {
        Self { precision: Precision::Exact, ..self }
    }

    const fn charted(self, family: Family) -> Self {
        Self { family, ..self }
    }

    pub(super) fn file(&self) -> String {
        let name: String = self.choice.chars().filter(char::is_ascii_alphanumeric).collect();
        format!("{name}{}.sbs", if self.calibrated { "-calibrated" } else { "" })
    }

    pub(super) fn pack_arguments(&self) -> String {
        let mut arguments = format!("{} -o {}", self.choice, self.file());
        arguments +=
            &format!(" --calibration {}", if self.calibrated { STATISTICS } else { "none" });
        if self.choice.contains("tcq") || self.choice.contains("--bits") {
            // As the peers' embeddings have, so that the layers alone differ.
            arguments += " --tensor *embed*=i8";
        }
        arguments
    }

    pub(super) fn run_arguments(&self) -> String {
        format!("{} --precision {}", self.file(), self.precision.name())
    }
}
