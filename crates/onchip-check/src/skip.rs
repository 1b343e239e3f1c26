//! Skipping a test aloud.

use std::io::Write;

use crate::suite::required_devices;

/// Whether a test can go on, given an attempt to use what it needs, such as `cuda` or `nvrtc`. If not, this
/// prints that `test` is skipped, and why.
///
/// # Panics
/// If the attempt failed and `ONCHIP_REQUIRE` lists `need`.
pub fn available<T>(need: &str, test: &str, attempt: onchip::Result<T>) -> bool {
    let Err(error) = attempt else { return true };
    assert!(
        !required_devices().iter().any(|kind| kind == need),
        "ONCHIP_REQUIRE asks for {need}: {error}"
    );
    // Unlike `eprintln!`, this is seen even though the test passes.
    let _ = std::io::stderr().write_all(format!("skipped: {test}: {error}\n").as_bytes());
    false
}
