//! Has `llama-server` answer several requests at once, with a LoRA adapter and without.

use std::fs::{self, File};
use std::net::TcpListener;
use std::path::Path;
use std::process::{Child, Command};
use std::thread;

use anyhow::{Result, ensure};
use serde::Deserialize;
use serde_json::json;

use super::adapter;
use super::build::LlamaCpp;
use super::check::AT_WORK;
use crate::shell::{Run, command};

const PROMPTS: [&str; 4] =
    ["The capital of France is", "def fibonacci(n):", "Once upon a time", "Water boils at"];
/// Rounding moves less than so much probability, and the adapter more.
const MOST_DISTANCE: f64 = 0.1;

#[derive(Deserialize)]
struct Answer {
    completion_probabilities: Vec<Step>,
}

#[derive(Deserialize)]
struct Step {
    id: u32,
    top_logprobs: Vec<Candidate>,
}

#[derive(Deserialize)]
struct Candidate {
    id: u32,
    logprob: f64,
}

struct Server {
    process: Child,
    url: String,
}

impl Server {
    fn start(mut program: Command, model: &Path, adapter: &Path, log: &Path) -> Result<Self> {
        let port = TcpListener::bind("127.0.0.1:0")?.local_addr()?.port();
        program.args(format!("--port {port} --parallel 4 --ctx-size 1024 --verbose").split(' '));
        program.arg("--model").arg(model).arg("--lora").arg(adapter).stderr(File::create(log)?);
        let server = Self { process: program.spawn()?, url: format!("http://127.0.0.1:{port}") };
        curl("--retry 60 --retry-delay 1 --retry-all-errors")
            .arg(format!("{}/health", server.url))
            .read()?;
        Ok(server)
    }

    fn answers(&self, adapter_scale: f32) -> Result<Vec<Answer>> {
        let ask = |prompt: &str| {
            let request = json!({
                "prompt": prompt, "n_predict": 12, "n_probs": 20, "temperature": 0, "ignore_eos": true,
                "lora": [{ "id": 0, "scale": adapter_scale }],
            });
            let mut curl = curl("--data");
            curl.args([request.to_string(), format!("{}/completion", self.url)]);
            Ok(Answer::deserialize(curl.read_json()?)?)
        };
        thread::scope(|scope| {
            let requests = PROMPTS.map(|prompt| scope.spawn(move || ask(prompt)));
            requests
                .into_iter()
                .map(|request| request.join().expect("asking does not panic"))
                .collect()
        })
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}

fn curl(arguments: &str) -> Command {
    command("curl", &format!("--silent --fail --noproxy * {arguments}"))
}

/// The mean share of probability that lies on other tokens, over the steps that follow the same text.
fn distance(answers: &[Answer], others: &[Answer]) -> f64 {
    let mut distances = Vec::new();
    for (answer, other) in answers.iter().zip(others) {
        for (step, other) in
            answer.completion_probabilities.iter().zip(&other.completion_probabilities)
        {
            let excess = |candidate: &Candidate| {
                let same = other.top_logprobs.iter().find(|other| other.id == candidate.id);
                (candidate.logprob.exp() - same.map_or(0.0, |same| same.logprob.exp())).max(0.0)
            };
            distances.push(step.top_logprobs.iter().map(excess).sum::<f64>());
            if step.id != other.id {
                break;
            }
        }
    }
    distances.iter().sum::<f64>() / distances.len() as f64
}

pub(super) fn check(llama_cpp: &LlamaCpp, model: &Path, folder: &Path) -> Result<()> {
    let [adapter, log] = ["adapter.gguf", "server.log"].map(|name| folder.join(name));
    fs::write(&adapter, adapter::for_smollm2())?;
    let plain_and_adapted = |program| -> Result<_> {
        let server = Server::start(program, model, &adapter, &log)?;
        Ok([server.answers(0.0)?, server.answers(1.0)?])
    };
    let theirs = plain_and_adapted(llama_cpp.alone("llama-server", ""))?;
    let ours = plain_and_adapted(llama_cpp.with_plugin("llama-server", ""))?;
    ensure!(
        String::from_utf8_lossy(&fs::read(&log)?).contains(AT_WORK),
        "the plug-in took nothing"
    );

    let [plain, adapted] = [0, 1].map(|which| distance(&ours[which], &theirs[which]));
    let effect = distance(&ours[0], &ours[1]);
    println!(
        "in llama-server, the plug-in moves {plain:.3} of the probability, and {adapted:.3} with an adapter that moves {effect:.3}"
    );
    ensure!(plain < MOST_DISTANCE && adapted < MOST_DISTANCE, "the server's answers differ");
    ensure!(effect > 2.0 * MOST_DISTANCE, "the adapter changes too little to tell");
    Ok(())
}
