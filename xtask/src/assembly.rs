//! Finds lost inlining. A function that is not inlined into a target's entry point is compiled
//! without its features, so its intrinsics become calls: ten times slower, and still correct.

use std::ops::RangeInclusive;
use std::path::PathBuf;

use anyhow::{Result, ensure};

use crate::shell::{Run, command, require};

/// An architecture's disassembler, and what must be found with it.
pub(crate) struct Architecture {
    objdump: &'static str,
    /// The instructions that some targets exist for. Each must stand in a hot loop.
    instructions: &'static [&'static str],
}

/// AVX-VNNI has the names of AVX-512's instructions, and differs in its encoding.
const X86: Architecture = Architecture {
    objdump: "objdump",
    instructions: &["vpdpbusd", "vpdpwssd", "{vex} vpdpbusd", "{vex} vpdpwssd"],
};
pub(crate) const ARM: Architecture =
    Architecture { objdump: "aarch64-linux-gnu-objdump", instructions: &["sdot", "smmla"] };

/// An address, a mnemonic, and the operands.
type Instruction<'a> = (u64, &'a str, &'a str);

fn parse(line: &str) -> Option<Instruction<'_>> {
    let (address, rest) = line.trim().split_once(':')?;
    let rest = rest.trim();
    let prefix = if rest.starts_with("{vex} ") { "{vex} ".len() } else { 0 };
    let end = rest[prefix..].find(char::is_whitespace).map_or(rest.len(), |end| prefix + end);
    let (mnemonic, operands) = rest.split_at(end);
    Some((u64::from_str_radix(address, 16).ok()?, mnemonic, operands.trim()))
}

/// Where a conditional branch goes.
fn branch_target(&(_, mnemonic, operands): &Instruction<'_>) -> Option<u64> {
    let conditional = mnemonic.starts_with('j') && mnemonic != "jmp"
        || ["b.", "cb", "tb"].iter().any(|start| mnemonic.starts_with(start));
    address(operands).filter(|_| conditional)
}

fn address(operands: &str) -> Option<u64> {
    u64::from_str_radix(operands.split(" <").next()?.rsplit([' ', ',']).next()?, 16).ok()
}

fn is_multiply_add((_, mnemonic, _): &Instruction<'_>) -> bool {
    ["fmadd", "fmla", "mulps", "mulpd", "pmaddwd", "pdpwssd", "pdpbusd", "smull", "sdot", "smmla"]
        .iter()
        .any(|part| mnemonic.contains(part))
}

/// The innermost loops of a function that multiply vectors.
fn hot_loops(function: &str) -> Vec<Vec<Instruction<'_>>> {
    let code: Vec<Instruction<'_>> = function.lines().filter_map(parse).collect();
    let backwards = |instruction: &Instruction<'_>| {
        branch_target(instruction).filter(|&to| to <= instruction.0).map(|to| to..=instruction.0)
    };
    let loops: Vec<RangeInclusive<u64>> = code.iter().filter_map(backwards).collect();
    let innermost = loops
        .iter()
        .filter(|outer| !loops.iter().any(|other| other != *outer && outer.contains(other.end())));
    let bodies = innermost.map(|range| {
        code.iter()
            .filter(|instruction| range.contains(&instruction.0))
            .copied()
            .collect::<Vec<_>>()
    });
    // A body with branches of its own may hold a cold path, such as a padded tail.
    let straight = |body: &Vec<Instruction<'_>>| {
        body.iter()
            .filter_map(branch_target)
            .all(|to| to <= body[0].0 || to > body[body.len() - 1].0)
    };
    // Cold paths that jump back are no loop, if something before that jump leaves for good.
    let repeats = |body: &Vec<Instruction<'_>>| {
        let within = body[0].0..=body[body.len() - 1].0;
        !body.iter().any(|&(_, mnemonic, operands)| match mnemonic {
            "jmp" | "b" => address(operands).is_some_and(|to| !within.contains(&to)),
            _ => mnemonic == "ret",
        })
    };
    bodies
        .filter(|body| body.iter().any(is_multiply_add))
        .filter(straight)
        .filter(repeats)
        .collect()
}

fn has_call(body: &[Instruction<'_>]) -> bool {
    body.iter().any(|(_, mnemonic, _)| ["call", "bl", "blr"].contains(mnemonic))
}

/// Code that must exist only inlined: intrinsics, primitives, and decoders.
fn must_be_inlined(name: &str) -> bool {
    name.contains("core_arch") && !name.contains("xgetbv")
        || name.contains("primitives::Simd")
        || name.contains("strided::Strided")
        || ["Format>", "Decoder>", "InOrder>"]
            .iter()
            .any(|role| name.contains(&format!("vector::{role}")))
}

pub(crate) fn check(architecture: &Architecture, tests: &[PathBuf]) -> Result<()> {
    let objdump = architecture.objdump;
    require(objdump, "apt-get install binutils binutils-aarch64-linux-gnu")?;
    // This one holds every kernel of every crate.
    let kernels = tests.iter().filter(|test| {
        test.file_name().is_some_and(|name| name.to_string_lossy().starts_with("kernels-"))
    });
    let listing =
        command(objdump, "--disassemble --demangle --no-show-raw-insn").args(kernels).read()?;
    let mut entries = 0;
    let mut loops = 0;
    let mut faults = Vec::new();
    let mut missing = architecture.instructions.to_vec();
    for function in listing.split("\n\n") {
        let name = function.lines().next().unwrap_or_default();
        if must_be_inlined(name) {
            faults.push(format!("not inlined: {name}"));
        }
        if name.contains("packmat_simd") && name.contains("::entry") {
            let hot = hot_loops(function);
            let with_calls = hot.iter().filter(|body| has_call(body)).count();
            missing
                .retain(|wanted| !hot.iter().flatten().any(|(_, mnemonic, _)| mnemonic == wanted));
            entries += 1;
            loops += hot.len();
            faults.extend(
                (with_calls > 0)
                    .then(|| format!("{name} has a call in {with_calls} of its hot loops")),
            );
        }
    }
    ensure!(
        entries > 50 && loops > 50,
        "only {entries} entry points and {loops} hot loops were found"
    );
    faults.extend(missing.iter().map(|instruction| format!("no hot loop has {instruction}")));
    ensure!(faults.is_empty(), "{}", faults.join("\n"));
    println!("no calls in the {loops} hot loops of {entries} entry points");
    Ok(())
}

pub(crate) fn check_native() -> Result<()> {
    check(if cfg!(target_arch = "x86_64") { &X86 } else { &ARM }, &crate::targets::native_tests()?)
}

#[test]
fn a_call_in_a_hot_loop_is_found() {
    let listing = |middle: &str| {
        format!(
            "10:\tvfmadd231ps %ymm0,%ymm1,%ymm2\n14:\t{middle}\n18:\tjne    10 <f>\n1c:\tcall 99 <panic>"
        )
    };
    let calls =
        |middle| hot_loops(&listing(middle)).iter().map(|body| has_call(body)).collect::<Vec<_>>();
    assert_eq!(calls("add $1,%rax"), [false]);
    assert_eq!(calls("jmp 18 <f>"), [false]);
    assert!(calls("jmp 4 <f>").is_empty());
    assert_eq!(calls("call 80 <g>"), [true]);
    assert!(calls("ret").is_empty());
    assert_eq!(parse("10:\t{vex} vpdpbusd %ymm0,%ymm1,%ymm2").unwrap().1, "{vex} vpdpbusd");
    assert!(must_be_inlined("<core::core_arch::x86::fma::_mm256_fmadd_ps>:"));
}
