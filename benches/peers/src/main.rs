//! Times packmat beside its peers, and prints a line of JSON for each measurement.
//!
//! The peers fix their number of threads when they start, so it comes from the environment.

mod contenders;
mod context;
mod engines;
mod experts;
mod generation;
mod ggml;
mod ggml_contenders;
mod model;
mod others;
mod products;
mod runtimes;
mod same_blocks;
mod shim;

fn main() {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        [race @ ("products" | "short"), rows, cols] => {
            products::race([rows, cols].map(|size| size.parse().unwrap()), race == "short")
        }
        ["blocks", name, rows, cols] => {
            same_blocks::race(name, [rows, cols].map(|side| side.parse().unwrap()))
        }
        ["experts", name] => experts::race(same_blocks::type_called(name)),
        ["others"] => others::race(),
        ["quantize", model] => engines::quantize(model.as_ref()),
        ["models", ref files @ ..] => generation::race(files),
        ["context", prompt, generated, file] => {
            context::race(file, prompt.parse().unwrap(), generated.parse().unwrap())
        }
        ["generation"] => generation::of_llama_cpp(),
        ["ik-model", file] => generation::of_ik_llama_cpp(file),
        ["tokens", ref files @ ..] => model::race(files),
        ["decoded", kind, model, statistics, output] => {
            model::write_decoded(kind, model.as_ref(), statistics.as_ref(), output.as_ref())
        }
        ["outputs", kind, model, statistics, ours, held_out] => {
            model::compare_outputs(kind, [model, statistics, ours, held_out].map(AsRef::as_ref))
        }
        _ => panic!("run `cargo xtask bench-peers`"),
    }
}
