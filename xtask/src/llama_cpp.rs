//! Shows that llama.cpp loads the GGUF files that packmat writes, and reads and writes text alike.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::model;
use crate::shell::{Run, build_release, command, root};

const PROMPT: &str = "The capital of France is";
/// What SmolLM2 answers in Transformers.
const ANSWER: &str =
    " Paris. Paris is the largest city in France and the capital of the French department";
/// These are exact enough to give all of it. The others must name the city: " located" is nearly as likely a
/// first word, and any rounding may choose it.
const FAITHFUL_TYPES: [&str; 4] = ["f32", "f16", "bf16", "q8_0"];
const SMALL_TYPES: [&str; 7] = ["q6_k", "q5_k", "q5_0", "q4_k", "q4_0", "iq4_nl", "iq4_xs"];
/// These are too coarse for all of so small a model, so each gets one matrix.
const TYPES_FOR_ONE_MATRIX: [&str; 9] =
    ["q5_1", "q4_1", "q3_k", "q2_k", "iq3_s", "iq3_xxs", "iq2_s", "iq2_xs", "iq2_xxs"];
const RECIPE: &str = "Q3_K_M";
const ARCHITECTURES: [&str; 7] =
    ["llama", "qwen2", "qwen3", "gemma3", "mixtral", "qwen3moe", "granitemoe"];

#[derive(clap::Args)]
pub(crate) struct CheckLlamaCpp {
    /// The folder that holds llama-completion, llama-quantize and llama-tokenize
    programs: PathBuf,
}

struct Check {
    theirs: PathBuf,
    ours: PathBuf,
    /// The GGUF file at hand.
    file: PathBuf,
}

impl CheckLlamaCpp {
    pub(crate) fn run(self) -> Result<()> {
        let folder = tempfile::tempdir()?;
        let check = Check {
            theirs: std::path::absolute(self.programs)?,
            ours: build_release()?,
            file: folder.path().join("model.gguf"),
        };
        ARCHITECTURES.into_iter().try_for_each(|name| check.tiny_model(name))?;
        check.smollm2()?;
        check.recipe(folder.path())
    }
}

impl Check {
    fn tiny_model(&self, architecture: &str) -> Result<()> {
        let model = root().join("crates/formats/tests/data/gguf/models").join(architecture);
        self.pack(&model, "--codec q4_0")?;
        let cases: Vec<Value> = serde_json::from_slice(&fs::read(model.join("texts.json"))?)?;
        for case in &cases {
            let tokens = self.tokens(case["text"].as_str().context("a case has no text")?)?;
            ensure!(tokens == case["ids"], "{architecture}: {tokens} are not the tokens of {case}");
        }
        self.completion()?;
        println!(
            "llama.cpp runs a {architecture} model, and tokenizes {} texts alike",
            cases.len()
        );
        Ok(())
    }

    fn smollm2(&self) -> Result<()> {
        let model = model::download(model::DEMO)?;
        let rules = TYPES_FOR_ONE_MATRIX.iter().zip(12..);
        let rules =
            rules.map(|(codec, layer)| format!(" --tensor blk.{layer}.ffn_down.weight={codec}"));
        let mixed = format!("q8_0{}", String::from_iter(rules));
        for codec in FAITHFUL_TYPES.into_iter().chain(SMALL_TYPES).chain([&mixed[..]]) {
            self.pack(&model, &format!("--calibration none --codec {codec}"))?;
            let text = self.completion()?;
            let is_right = if FAITHFUL_TYPES.contains(&codec) {
                text.starts_with(ANSWER)
            } else {
                text.contains("Paris")
            };
            ensure!(is_right, "in {codec}, llama.cpp goes on with {text:?}");
            println!("{codec}: {PROMPT}{}", text.lines().next().unwrap_or_default());
        }

        let text = fs::read_to_string(root().join("docs/precision.md"))?
            + "<|im_end|>naïve  日本語 🙂\r\n\t1234";
        let mut generate =
            command(self.ours.join("packmat-llm"), "generate --json --tokens 0 --prompt");
        let expected = &generate.arg(&text).arg(model).read_json()?["prompt_tokens"];
        ensure!(
            self.tokens(&text)? == *expected,
            "llama.cpp does not give the tokens of tokenizer.json"
        );
        println!(
            "llama.cpp gives the same {} tokens as tokenizer.json",
            expected.as_array().map_or(0, Vec::len)
        );
        Ok(())
    }

    /// llama-quantize takes our importance matrix, and gives each tensor the type that we expect of it.
    fn recipe(&self, folder: &Path) -> Result<()> {
        let model = model::download(model::DEMO)?;
        let [imatrix, theirs] = ["imatrix.gguf", "theirs.gguf"].map(|name| folder.join(name));
        let mut calibrate =
            command(self.ours.join("packmat-llm"), "calibrate --precision int8 --samples 2 -o");
        calibrate.args([&imatrix, &model]).quietly()?;
        self.pack(&model, "--codec bf16")?;
        let mut quantize = command(self.theirs.join("llama-quantize"), "--imatrix");
        quantize.args([&imatrix, &self.file, &theirs]).arg(RECIPE).quietly()?;
        self.pack(&model, &format!("--calibration none --codec {RECIPE}"))?;

        let describe = |file: &Path| -> Result<_> {
            let report =
                command(self.ours.join("packmat"), "inspect --json").arg(file).read_json()?;
            let tensors = report["tensors"].as_array().context("it lists no tensors")?.iter();
            let types = BTreeMap::from_iter(
                tensors.map(|tensor| (tensor["name"].to_string(), tensor["codec"].clone())),
            );
            let keys = report["gguf_metadata"].as_array().context("it lists no keys")?;
            let value = |key: &str| {
                keys.iter().find(|pair| pair["key"] == key).map(|pair| pair["value"].clone())
            };
            Ok(((types, value("general.file_type")), value("quantize.imatrix.entries_count")))
        };
        let [(ours, _), (expected, entries)] = [describe(&self.file)?, describe(&theirs)?];
        ensure!(entries.is_some(), "llama-quantize has not used the importance matrix");
        ensure!(ours == expected, "{RECIPE} gives {expected:?} in llama.cpp, not {ours:?}");
        ensure!(
            self.file.metadata()?.len() <= theirs.metadata()?.len(),
            "our {RECIPE} is the larger file"
        );
        println!(
            "llama-quantize reads our importance matrix, and its {RECIPE} has the types that we expect"
        );
        Ok(())
    }

    fn pack(&self, model: &Path, options: &str) -> Result<()> {
        let mut pack = command(self.ours.join("packmat"), &format!("pack {options} -o"));
        pack.arg(&self.file).arg(model).quietly().map(drop)
    }

    fn llama_cpp(&self, program: &str, arguments: &str, prompt: &str) -> Result<String> {
        let mut command = command(self.theirs.join(program), arguments);
        Ok(command.arg("--model").arg(&self.file).args(["--prompt", prompt]).quietly()?.output)
    }

    fn tokens(&self, text: &str) -> Result<Value> {
        Ok(serde_json::from_str(&self.llama_cpp("llama-tokenize", "--ids --no-escape", text)?)?)
    }

    fn completion(&self) -> Result<String> {
        let greedy = "--predict 16 --temp 0 --ctx-size 256 --no-conversation --no-display-prompt";
        self.llama_cpp("llama-completion", greedy, PROMPT)
    }
}
