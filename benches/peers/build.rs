//! Links the libraries that `cargo xtask bench-peers` has built with cmake.

fn main() {
    let folder = |name| std::env::var(name).expect("run `cargo xtask bench-peers`");
    let (source, build) = (folder("LLAMA_SOURCE"), folder("LLAMA_BUILD"));
    let includes = [format!("{source}/include"), format!("{source}/ggml/include")];
    cc::Build::new().cpp(true).std("c++17").includes(includes).file("src/shim.cpp").compile("shim");
    println!("cargo::rerun-if-changed=src/shim.cpp");
    println!("cargo::rustc-link-search={build}/src\ncargo::rustc-link-search={build}/ggml/src");
    for library in [
        "static=llama",
        "static=ggml",
        "static=ggml-cpu",
        "static=ggml-base",
        "stdc++",
        "gomp",
        "openblas",
    ] {
        println!("cargo::rustc-link-lib={library}");
    }
}
