//! The command, as its users meet it.

mod awkward;
mod calibrating;
mod commands;
mod folders;
mod gguf;
mod harm;
mod inputs;
#[cfg(unix)]
mod large;
mod quantized;
#[cfg(unix)]
mod replacing;
mod reports;
mod sensitive;
#[path = "../../../formats/tests/formats/tflite.rs"]
mod tflite;
mod transposed;
mod trellis;

use std::path::PathBuf;
use std::process::Command;

use packmat_tensor::{Element, Entry, Store, Tensor};
use serde_json::Value;

/// A folder to run the command in.
struct Desk(tempfile::TempDir);

impl Desk {
    fn new() -> Self {
        Self(tempfile::Builder::new().prefix("a désk ").tempdir().unwrap())
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        std::fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        std::fs::write(self.path(name), bytes).unwrap();
    }

    fn read(&self, name: &str) -> Vec<u8> {
        std::fs::read(self.path(name)).unwrap()
    }

    fn save(&self, name: &str, entries: impl IntoIterator<Item = Entry>) {
        let mut bytes = Vec::new();
        packmat_formats::safetensors::write(
            &Store::default().with_entries(entries).unwrap(),
            &mut bytes,
            &(),
        )
        .unwrap();
        self.write(name, bytes);
    }

    fn save_npy(&self, name: &str, header: &str, values: &[u8]) {
        self.write(
            name,
            [b"\x93NUMPY\x01\x00", &[header.len() as u8, 0][..], header.as_bytes(), values]
                .concat(),
        );
    }

    fn open(&self, name: &str) -> Store {
        packmat_formats::open(self.path(name), &Default::default()).unwrap()
    }

    fn floats(&self, name: &str) -> Vec<f32> {
        self.open(name).entries()[0].to_f32().unwrap()
    }

    fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_packmat"));
        command.current_dir(&self.0).args(arguments.split(' '));
        command
    }

    #[track_caller]
    fn run(&self, arguments: &str) -> String {
        let output = self.command(arguments).output().unwrap();
        assert!(
            output.status.success(),
            "{arguments}: {}",
            String::from_utf8_lossy(&output.stderr)
        );
        String::from_utf8(output.stdout).unwrap()
    }

    /// What a successful command writes to standard error.
    #[track_caller]
    fn notes(&self, arguments: &str) -> String {
        let output = self.command(arguments).output().unwrap();
        let notes = String::from_utf8(output.stderr).unwrap();
        assert!(output.status.success(), "{arguments}: {notes}");
        notes
    }

    #[track_caller]
    fn notes_all(&self, arguments: &str, expected: &[&str]) {
        let notes = self.notes(arguments);
        assert!(expected.iter().all(|text| notes.contains(text)), "{arguments}: {notes}");
    }

    /// The paths of all files in and under a folder, in order.
    fn tree(&self, folder: &str) -> Vec<String> {
        let mut paths = Vec::new();
        for entry in self.path(folder).read_dir().unwrap().map(Result::unwrap) {
            let name = entry.file_name().into_string().unwrap();
            if entry.file_type().unwrap().is_dir() {
                paths.extend(
                    self.tree(&format!("{folder}/{name}"))
                        .iter()
                        .map(|path| format!("{name}/{path}")),
                );
            } else {
                paths.push(name);
            }
        }
        paths.sort();
        paths
    }

    fn names(&self, model: &str) -> Vec<String> {
        self.open(model).entries().iter().map(|entry| entry.name().into()).collect()
    }

    /// Runs under the shell's `limits`, on two threads, whose stacks count as data too.
    #[cfg(unix)]
    fn limited(&self, limits: &str, arguments: &str) -> std::process::Output {
        let script = format!("{limits}; exec \"$0\" {arguments} --threads 2");
        Command::new("sh")
            .args(["-c", &script, env!("CARGO_BIN_EXE_packmat")])
            .current_dir(&self.0)
            .output()
            .unwrap()
    }

    #[track_caller]
    fn json(&self, arguments: &str) -> Value {
        serde_json::from_str(&self.run(&format!("{arguments} --json"))).unwrap()
    }

    #[track_caller]
    fn fails(&self, arguments: &str, causes: &[&str]) {
        let output = self.command(arguments).output().unwrap();
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(
            output.status.code() == Some(1) && causes.iter().all(|cause| message.contains(cause)),
            "{arguments}: {message}"
        );
    }

    #[track_caller]
    fn assert_same_tensors(&self, a: &str, b: &str) {
        let a = self.open(a);
        let b = self.open(b);
        assert_eq!(a.entries().len(), b.entries().len());
        a.entries().iter().for_each(|entry| {
            assert!(entry.same_bytes(b.get(entry.name()).unwrap()).unwrap(), "{entry:?}")
        });
    }
}

fn entry<T: Element>(name: &str, shape: &[usize], values: Vec<T>) -> Entry {
    Entry::new(name, Tensor::from_values(shape, values).unwrap())
}

fn waves(name: &str, shape: &[usize]) -> Entry {
    entry(
        name,
        shape,
        (0..shape.iter().product()).map(|i: usize| 3.0 * (i as f32 + 0.5).sin()).collect(),
    )
}

fn safetensors(header: &str, data: &[u8]) -> Vec<u8> {
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), data].concat()
}
