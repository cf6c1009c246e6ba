// Every program in `fuzz_targets/` is this, and runs the target that it is named after.

const TARGET: &str = env!("CARGO_BIN_NAME");

libfuzzer_sys::fuzz_target!(init: lazaret_fuzz_targets::write_seeds(TARGET), |input: &[u8]| {
    lazaret_fuzz_targets::check(TARGET, input);
});
