//! ggml's layouts, numbers and functions, as `build.rs` found them in the headers.

#![allow(clippy::all, clippy::restriction, clippy::pedantic, unreachable_pub, unused)]
#![allow(non_camel_case_types, non_snake_case, non_upper_case_globals)]

include!(concat!(env!("OUT_DIR"), "/ggml.rs"));
