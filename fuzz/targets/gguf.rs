#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| packmat_fuzz::parse("gguf", bytes));
