//! The fuzz targets share their code with the seeded mutation tests.

#[path = "../../crates/formats/tests/formats/fuzzing.rs"]
mod fuzzing;

/// Gives `bytes` to the parser of this name.
pub fn parse(name: &str, bytes: &[u8]) {
    let (_, parser) = fuzzing::PARSERS.iter().find(|parser| parser.0 == name).expect("a parser of this name");
    parser(bytes);
}
