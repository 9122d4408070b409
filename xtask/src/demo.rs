//! From a checkpoint to a sentence, in the codec and the precision that packmat is best at.

use std::path::Path;

use anyhow::Result;

use crate::shell::{Run, build_release, command, root, target_dir};

pub(crate) fn run(model: &Path) -> Result<()> {
    let programs = build_release()?;
    let llm = |arguments: &str| command(programs.join("packmat-llm"), arguments);
    let folder = tempfile::tempdir()?;
    let statistics = folder.path().join("statistics.safetensors");
    let packed = target_dir().join("demo.sbs");
    let mut pack = command(programs.join("examples/demo"), "");
    pack.args([model, &packed]);

    if llm("generate --tokens 1 --prompt Hello").arg(model).read().is_err() {
        println!("packmat-llm cannot run this model to calibrate it, so it is packed into 8 bits.");
        return pack.run();
    }
    println!("Calibrating on a few texts that the model writes itself.");
    llm("calibrate --samples 4 -o").args([&statistics, model]).read()?;
    pack.arg(statistics).run()?;

    println!("\nAgainst the original, on a text that the calibration has not seen:");
    let mut eval = llm("eval --precision int8 --tokens 256 --text");
    eval.arg(root().join("LICENSE")).arg(&packed).arg("--baseline").arg(model).run()?;
    println!();
    let mut generate = llm("generate --precision int8 --tokens 16");
    generate.arg(packed).args(["--prompt", "The capital of France is"]).run()
}
