//! Compiles C programs against the libraries, as pkg-config describes them, and runs those.

#![cfg(target_os = "linux")]

use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::Command;
use std::{env, fs};

use packmat_tensor::{Codec, Entry, StoreWriter, Tensor};
use tempfile::TempDir;

const CRATE: &str = env!("CARGO_MANIFEST_DIR");
const SANITIZERS: &str = "-fsanitize=address,undefined -fno-sanitize-recover=all";

/// A folder in which packmat is installed, and which has a small model.
struct Prefix(TempDir);

impl Prefix {
    fn with(library: &str) -> Self {
        let prefix = tempfile::tempdir().unwrap();
        let path = |name: &str| prefix.path().join(name);
        fs::create_dir_all(path("lib/pkgconfig")).unwrap();
        fs::copy(Path::new(CRATE).join("packmat.pc"), path("lib/pkgconfig/packmat.pc")).unwrap();
        symlink(Path::new(CRATE).join("include"), path("include")).unwrap();
        symlink(env::current_exe().unwrap().with_file_name(library), path("lib").join(library))
            .unwrap();

        // The rows hold 1, -2, 3 and so on throughout.
        let of_row = |row: usize| (row + 1) as f32 * [1.0, -1.0][row % 2];
        let values = Vec::from_iter((0..64 * 256).map(|at| of_row(at / 256)));
        let mut writer = StoreWriter::create(path("model.sbs")).unwrap();
        for (name, shape) in [("up.weight", &[64, 256][..]), ("experts.weight", &[2, 32, 256])] {
            let tensor = Tensor::from_values(shape, values.clone()).unwrap();
            writer.encode(&Entry::new(name, tensor), Codec::F32).unwrap();
        }
        writer.commit().unwrap();
        Self(prefix)
    }

    /// What the command prints, if it succeeds.
    fn shell(&self, command: &str) -> String {
        let output = Command::new("sh")
            .args(["-ec", command])
            .current_dir(&self.0)
            .env("PKG_CONFIG_PATH", self.0.path().join("lib/pkgconfig"))
            .env("LD_LIBRARY_PATH", self.0.path().join("lib"))
            .output()
            .unwrap();
        assert!(output.status.success(), "{command}:\n{}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }

    fn run(&self, program: &str, compiler: &str) -> String {
        fs::write(self.0.path().join("main.c"), program).unwrap();
        let packmat = "$(pkg-config --cflags --libs --static packmat)";
        self.shell(&format!("{compiler} -Wall -Werror -fopenmp main.c {packmat} -o main; ./main"))
    }
}

#[test]
fn the_manuals_program_runs_on_both_libraries_and_under_sanitizers() {
    let manual = fs::read_to_string(Path::new(CRATE).join("README.md")).unwrap();
    let block = |kind: &str| manual.split("```").find_map(|part| part.strip_prefix(kind)).unwrap();
    for (library, compiler) in
        [("libpackmat.so", "cc -std=c99".into()), ("libpackmat.a", format!("cc {SANITIZERS}"))]
    {
        assert_eq!(Prefix::with(library).run(block("c\n"), &compiler), block("text\n"));
    }
}

#[test]
fn products_are_right_and_misuse_is_an_error() {
    let prefix = Prefix::with("libpackmat.so");
    assert_eq!(
        prefix.run(include_str!("interface.c"), &format!("cc {SANITIZERS}")),
        "all passed\n"
    );
}

#[test]
fn cpp_takes_the_header_and_the_versions_agree() {
    let prefix = Prefix::with("libpackmat.so");
    let program =
        "#include <cstdio>\n#include <packmat.h>\nint main() { puts(packmat_version()); }";
    assert_eq!(prefix.run(program, "c++"), prefix.shell("pkg-config --modversion packmat"));
}

#[test]
fn the_header_is_that_of_the_source() {
    let config = cbindgen::Config::from_file(Path::new(CRATE).join("cbindgen.toml")).unwrap();
    let source = Path::new(CRATE).join("src/lib.rs");
    let bindings =
        cbindgen::Builder::new().with_config(config).with_src(source).generate().unwrap();
    let header = Path::new(CRATE).join("include/packmat.h");
    assert!(
        !bindings.write_to_file(header),
        "packmat.h was out of date, and has been written anew"
    );
}
