//! From a checkpoint to a sentence, in the codec and the precision that packmat is best at.

use std::path::Path;
use std::time::Instant;

use anyhow::Result;

use crate::shell::{Run, build_release, command, root, target_dir};

pub(crate) fn run(model: &Path) -> Result<()> {
    let programs = build_release()?;
    let llm = |arguments: &str| command(programs.join("packmat-llm"), arguments);
    let packed = target_dir().join("demo.sbs");
    let can_be_run = llm("generate --tokens 1 --prompt Hello").arg(model).read().is_ok();
    let codec = if can_be_run {
        println!("Packing into 4 bits. The model first writes the texts that it is calibrated on.");
        "tcq4"
    } else {
        println!("packmat cannot run this model to calibrate it, so it is packed into 8 bits.");
        "i8"
    };
    let start = Instant::now();
    command(programs.join("packmat"), &format!("pack --codec {codec} -o"))
        .args([&packed, model])
        .run()?;
    println!("That took {:.0} s.\n", start.elapsed().as_secs_f64());
    command(programs.join("examples/demo"), "").arg(&packed).run()?;
    if !can_be_run {
        return Ok(());
    }

    println!("\nAgainst the original, on a text that the calibration has not seen:");
    let mut eval = llm("eval --precision int8 --tokens 256 --text");
    eval.arg(root().join("LICENSE")).arg(&packed).arg("--baseline").arg(model).run()?;
    println!();
    let mut generate = llm("generate --precision int8 --tokens 16");
    generate.arg(packed).args(["--prompt", "The capital of France is"]).run()
}
