// Runs one of Rust's test programs that is built for wasm32-unknown-unknown.
//
// Such a program prints nothing and takes no arguments. A failing test traps, and the stack trace
// names it.

import { readFileSync } from "node:fs";

Error.stackTraceLimit = 50;

const runner = {
  print(start, length) {
    const bytes = new Uint8Array(instance.exports.memory.buffer, start, length);
    console.log(new TextDecoder().decode(bytes));
  },
};
const { instance } = await WebAssembly.instantiate(readFileSync(process.argv[2]), { runner });
const status = instance.exports.main(0, 0);
console.log(`test result: ${status === 0 ? "ok" : "FAILED"}`);
process.exitCode = status;
