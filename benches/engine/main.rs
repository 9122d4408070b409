//! Times what the engine does around its kernels: `cargo xtask bench-engine`.

mod attention;
mod batches;
mod convolutions;
mod experts;
mod layer;
mod turns;

fn main() {
    let filter = Vec::from_iter(std::env::args().skip(1));
    let parts: [(&str, fn()); 5] = [
        ("batches", batches::run),
        ("layer", layer::run),
        ("experts", experts::run),
        ("convolutions", convolutions::run),
        ("attention", attention::run),
    ];
    for (name, run) in parts {
        if filter.is_empty() || filter.iter().any(|wanted| wanted == name) {
            run();
            println!();
        }
    }
}
