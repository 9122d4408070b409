// Times two builds of cases.rs in turns: one without vectors, and one with them.
// `cargo xtask bench-wasm` runs this.

import { readFileSync } from "node:fs";

const TURNS = 10;

async function contender(path) {
  const leastSeconds = new Map();
  const runner = {
    seconds: () => performance.now() / 1000,
    record(start, length, seconds) {
      const bytes = new Uint8Array(instance.exports.memory.buffer, start, length);
      const name = new TextDecoder().decode(bytes);
      leastSeconds.set(name, Math.min(seconds, leastSeconds.get(name) ?? Infinity));
    },
  };
  const { instance } = await WebAssembly.instantiate(readFileSync(path), { runner });
  return { takeTurn: instance.exports.take_turn, leastSeconds };
}

const [scalar, vectors] = await Promise.all(process.argv.slice(2).map(contender));
for (let turn = 0; turn < TURNS; turn++) {
  scalar.takeTurn();
  vectors.takeTurn();
}

console.log(`Node ${process.version}\n`);
console.log("| Work | `scalar`, µs | `wasm128`, µs | Ratio |\n| --- | --- | --- | --- |");
for (const [name, slow] of scalar.leastSeconds) {
  const fast = vectors.leastSeconds.get(name);
  const cells = [(1e6 * slow).toFixed(0), (1e6 * fast).toFixed(0), (slow / fast).toFixed(1)];
  console.log(`| ${name} | ${cells.join(" | ")} |`);
}
