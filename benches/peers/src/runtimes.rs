//! onnxruntime, OpenVINO and torch as contenders. Each runs in a Python process of its own, which times
//! a round when it is asked to.

use std::cell::RefCell;
use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::Duration;

use packmat_benches::inputs::COLD_BYTES;
use tempfile::TempDir;

use crate::contenders::{Contender, Width};

/// A library, a kind that `runtimes/serve.py` knows, and its bits with scales in f32 or f16.
const KINDS: [(&str, &str, f64); 7] = [
    ("onnxruntime", "8 bits in 128", 8.25),
    ("onnxruntime", "dynamic int8", 8.0),
    ("OpenVINO", "8 bits", 8.0),
    ("torch", "dynamic int8", 8.0),
    ("onnxruntime", "4 bits in 32", 4.5),
    ("onnxruntime", "4 bits in 128", 4.25),
    ("OpenVINO", "4 bits in 128", 4.125),
];
/// Some round a whole batch with one scale, which its outliers make coarse.
const BOUND: f64 = 0.5;

struct Server {
    process: Child,
    answers: BufReader<ChildStdout>,
    folder: TempDir,
}

impl Server {
    fn start(kind: &str, cols: usize, weights: &[f32]) -> Self {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("weights"), bytemuck::cast_slice(weights)).unwrap();
        let python = std::env::var_os("PEER_PYTHON").expect("run `cargo xtask bench-peers`");
        let mut process = Command::new(python)
            .args(["-B", "benches/peers/runtimes/serve.py", kind])
            .arg(folder.path())
            .args([cols, rayon::current_num_threads()].map(|number| number.to_string()))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let answers = BufReader::new(process.stdout.take().unwrap());
        let mut server = Self { process, answers, folder };
        server.answer();
        server
    }

    fn answer(&mut self) -> String {
        let mut line = String::new();
        assert!(self.answers.read_line(&mut line).unwrap() > 0, "a runtime has failed");
        line
    }

    fn read(&self, name: &str) -> Vec<f32> {
        let bytes = std::fs::read(self.folder.path().join(name)).unwrap();
        bytes.as_chunks().0.iter().copied().map(f32::from_le_bytes).collect()
    }

    fn seconds_per_product(&mut self, x: &[f32], distinct: usize, y: &mut [f32]) -> f64 {
        std::fs::write(self.folder.path().join("x"), bytemuck::cast_slice(x)).unwrap();
        writeln!(self.process.stdin.as_ref().unwrap(), "{distinct}").unwrap();
        let seconds = self.answer().trim().parse().unwrap();
        y.copy_from_slice(&self.read("y"));
        // Their threads spin on for a while, and would slow the next contender.
        if rayon::current_num_threads() > 1 {
            std::thread::sleep(Duration::from_millis(50));
        }
        seconds
    }
}

impl Drop for Server {
    /// Waiting closes its input first, and so ends it.
    fn drop(&mut self) {
        self.process.wait().unwrap();
    }
}

pub fn all(width: Width, [_, cols]: [usize; 2], weights: &[f32]) -> Vec<Contender> {
    let contender = |(library, kind, bits): (&'static str, &str, f64)| {
        let server = Server::start(&format!("{library} {kind}"), cols, weights);
        let decoded = server.read("decoded");
        let server = RefCell::new(server);
        Contender {
            library,
            kind: kind.into(),
            bits,
            bound: BOUND,
            copies: (8.0 * COLD_BYTES as f64 / bits / weights.len() as f64).ceil() as usize,
            decoded,
            run: Box::new(move |round, y| {
                round.products as f64
                    * server.borrow_mut().seconds_per_product(round.x, round.distinct, y)
            }),
        }
    };
    KINDS.into_iter().filter(|&(.., bits)| Width::of(bits) == width).map(contender).collect()
}
