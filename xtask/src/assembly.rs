//! Finds lost inlining. A function that is not inlined into a target's entry point is compiled
//! without its features, so its intrinsics become calls: ten times slower, and still correct.

use std::ops::RangeInclusive;
use std::path::PathBuf;

use anyhow::{Result, ensure};

use crate::shell::{Run, command, require};

/// An address, a mnemonic, and the operands.
type Instruction<'a> = (u64, &'a str, &'a str);

fn parse(line: &str) -> Option<Instruction<'_>> {
    let (address, rest) = line.trim().split_once(':')?;
    let (mnemonic, operands) =
        rest.trim().split_once(char::is_whitespace).unwrap_or((rest.trim(), ""));
    Some((u64::from_str_radix(address, 16).ok()?, mnemonic, operands.trim()))
}

/// Where a conditional branch goes.
fn branch_target(&(_, mnemonic, operands): &Instruction<'_>) -> Option<u64> {
    let conditional = mnemonic.starts_with('j') && mnemonic != "jmp"
        || ["b.", "cb", "tb"].iter().any(|start| mnemonic.starts_with(start));
    u64::from_str_radix(operands.split(" <").next()?.rsplit([' ', ',']).next()?, 16)
        .ok()
        .filter(|_| conditional)
}

fn is_multiply_add((_, mnemonic, _): &Instruction<'_>) -> bool {
    ["fmadd", "fmla", "mulps", "mulpd", "pmaddwd", "pdpwssd", "smull"]
        .iter()
        .any(|part| mnemonic.contains(part))
}

/// The innermost loops of a function that multiply vectors, and how many of them contain a call.
fn hot_loops(function: &str) -> (usize, usize) {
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
    let hot: Vec<_> =
        bodies.filter(|body| body.iter().any(is_multiply_add)).filter(straight).collect();
    let calls = |body: &&Vec<Instruction<'_>>| {
        body.iter().any(|(_, mnemonic, _)| ["call", "bl", "blr"].contains(mnemonic))
    };
    (hot.len(), hot.iter().filter(calls).count())
}

/// Code that must exist only inlined: intrinsics, primitives, and decoders.
fn must_be_inlined(name: &str) -> bool {
    name.contains("core_arch") && !name.contains("xgetbv")
        || name.contains("primitives::Simd")
        || name.contains("vector::Format>")
}

pub(crate) fn check(objdump: &str, tests: &[PathBuf]) -> Result<()> {
    require(objdump, "apt-get install binutils binutils-aarch64-linux-gnu")?;
    // This one holds every kernel of every crate.
    let kernels = tests.iter().filter(|test| {
        test.file_name().is_some_and(|name| name.to_string_lossy().starts_with("kernels-"))
    });
    let listing =
        command(objdump, "--disassemble --demangle --no-show-raw-insn").args(kernels).read()?;
    let (mut entries, mut loops, mut faults) = (0, 0, Vec::new());
    for function in listing.split("\n\n") {
        let name = function.lines().next().unwrap_or_default();
        if must_be_inlined(name) {
            faults.push(format!("not inlined: {name}"));
        }
        if name.contains("packmat_simd") && name.contains("::entry") {
            let (hot, with_calls) = hot_loops(function);
            (entries, loops) = (entries + 1, loops + hot);
            faults.extend(
                (with_calls > 0).then(|| format!("a call in {with_calls} hot loops of {name}")),
            );
        }
    }
    ensure!(
        entries > 50 && loops > 50,
        "only {entries} entry points and {loops} hot loops were found"
    );
    ensure!(faults.is_empty(), "{}", faults.join("\n"));
    println!("no calls in the {loops} hot loops of {entries} entry points");
    Ok(())
}

pub(crate) fn check_native() -> Result<()> {
    check("objdump", &crate::targets::native_tests()?)
}

#[test]
fn a_call_in_a_hot_loop_is_found() {
    let listing = |middle: &str| {
        format!(
            "10:\tvfmadd231ps %ymm0,%ymm1,%ymm2\n14:\t{middle}\n18:\tjne    10 <f>\n1c:\tcall 99 <panic>"
        )
    };
    assert_eq!(hot_loops(&listing("add $1,%rax")), (1, 0));
    assert_eq!(hot_loops(&listing("call 80 <g>")), (1, 1));
    assert!(must_be_inlined("<core::core_arch::x86::fma::_mm256_fmadd_ps>:"));
}
