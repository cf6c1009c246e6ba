//! Times the host's processor, for a guest that is emulated and cannot time its own.

/// The rate of the time-stamp counter in kHz, which an emulated processor has from the host's.
#[cfg(target_arch = "x86_64")]
#[allow(unsafe_code)]
pub(super) fn clock_rate() -> u128 {
    static RATE: std::sync::OnceLock<u128> = std::sync::OnceLock::new();
    // The reading that the two clocks agree on best, since the thread may be put aside in between.
    let now = || {
        // SAFETY: every x86-64 processor has the instruction, and it only returns a number.
        let ticks = || unsafe { std::arch::x86_64::_rdtsc() };
        let readings = [(); 8].map(|()| (ticks(), std::time::Instant::now(), ticks()));
        let [first, others @ ..] = readings;
        others.into_iter().fold(first, |a, b| if b.2 - b.0 < a.2 - a.0 { b } else { a })
    };
    *RATE.get_or_init(|| {
        let (before, start, _) = now();
        std::thread::sleep(std::time::Duration::from_millis(20));
        let (after, end, _) = now();
        u128::from(after - before) * 1_000_000 / (end - start).as_nanos()
    })
}

#[cfg(not(target_arch = "x86_64"))]
pub(super) fn clock_rate() -> u128 {
    0
}
