//! The stopwatch that both programs use.

use std::time::Instant;

/// The median time of one call, in microseconds. The first calls, which fill caches, are left out.
pub fn microseconds(mut call: impl FnMut()) -> f64 {
    let mut time = |_| {
        let start = Instant::now();
        call();
        start.elapsed().as_secs_f64() * 1e6
    };
    median((0..110).map(&mut time).skip(10).collect())
}

/// The middle value.
pub fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values.get(values.len() / 2).copied().unwrap_or(f64::NAN)
}
