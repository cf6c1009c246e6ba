// `run.mjs MODULE FUNCTION` calls one function of this folder for `harness/peers.py`. Its argument
// is the JSON on standard input, and its result goes to standard output.
import { json } from "node:stream/consumers";

const [module, name] = process.argv.slice(2);
const functions = await import(`./${module}.mjs`);
console.log(JSON.stringify(await functions[name](await json(process.stdin))));
