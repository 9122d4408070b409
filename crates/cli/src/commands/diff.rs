use std::path::PathBuf;

use packmat_formats::gemma::ModelConfig;
use packmat_tensor::{Comparison, Difference, Distortion, diff};
use serde_json::json;

use crate::progress::Bar;
use crate::report::{Report, decibels, distortion_json, note, table};
use crate::source::Reading;

/// Show the error of each tensor between two models, worst first
#[derive(clap::Args)]
#[command(after_help = "Example:\n  packmat diff my-model/ model.sbs")]
pub(crate) struct Diff {
    /// The model that is taken as right
    a: PathBuf,
    /// The model to compare with it
    b: PathBuf,
    #[command(flatten)]
    reading: Reading,
}

fn status(comparison: &Comparison) -> &'static str {
    match comparison {
        Comparison::OnlyInFirst => "only_in_a",
        Comparison::OnlyInSecond => "only_in_b",
        Comparison::Shapes(..) => "shapes_differ",
        Comparison::SameBytes => "equal",
        Comparison::Values(error) if error.exact() == error.count() => "equal",
        _ => "values_differ",
    }
}

fn error(difference: &Difference) -> Option<Distortion> {
    if let Comparison::Values(error) = difference.comparison { Some(error) } else { None }
}

impl Diff {
    pub(crate) fn run(self) -> anyhow::Result<Report> {
        let models = self.reading.open_alike(&[self.a, self.b])?;
        let (a, b) = (&models[0], &models[1]);
        let is_gemma = |store| matches!(ModelConfig::of(store), Ok(Some(_)));
        if is_gemma(a) != is_gemma(b) {
            note(
                "only one is a gemma.cpp model, which has names and layouts of its own; `unpack --hf` undoes those",
            );
        }
        let differences = diff(a, b, &Bar::new(a.value_count())?)?;
        let total = differences.iter().filter_map(error).reduce(Distortion::merge);
        let differing = differences
            .iter()
            .filter(|difference| status(&difference.comparison) != "equal")
            .count();

        let row = |Difference { name, comparison, .. }: &Difference| match comparison {
            Comparison::Values(error) => [
                name.clone(),
                decibels(*error),
                format!("{:.3e}", error.max_error()),
                error.sign_flips().to_string(),
            ],
            Comparison::Shapes(a, b) => {
                [name.clone(), format!("shapes differ: {a} and {b}"), String::new(), String::new()]
            }
            other => [name.clone(), status(other).replace('_', " "), String::new(), String::new()],
        };
        let overall = total
            .map(|total| format!("; SNR of those that can be compared: {}", decibels(total)))
            .unwrap_or_default();
        let rows =
            table(["tensor", "SNR", "largest error", "sign flips"], differences.iter().map(row));
        let tensor = |difference: &Difference| json!({ "name": difference.name, "status": status(&difference.comparison), "distortion": error(difference).map(distortion_json) });
        Ok(Report {
            text: format!("{rows}\n{differing} of {} tensors differ{overall}\n", differences.len()),
            json: json!({ "equal": differing == 0, "snr_db": total.map(Distortion::snr_db), "tensors": differences.iter().map(tensor).collect::<Vec<_>>() }),
        })
    }
}
