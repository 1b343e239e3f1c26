//! Sizes in bytes, as people write them.

const UNITS: [&str; 5] = ["B", "KiB", "MiB", "GiB", "TiB"];

/// Reads `4096`, `64KiB` or `1.5GiB`. For clap: `#[arg(value_parser = size::parse)]`.
pub fn parse(text: &str) -> Result<usize, String> {
    let text = text.trim();
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let power = UNITS.iter().position(|known| known.eq_ignore_ascii_case(unit));
    let (whole, fraction) = number.trim().split_once('.').unwrap_or((number.trim(), ""));
    let digits = format!("{whole}{fraction}");
    let readable = !digits.is_empty() && digits.bytes().all(|byte| byte.is_ascii_digit());
    let Some(power) = power.or(unit.is_empty().then_some(0)).filter(|_| readable) else {
        return Err("write a size as 4096, 64KiB, 512MiB or 2GiB".into());
    };
    let too_large = || format!("a size can be at most {} bytes", usize::MAX);
    let scaled =
        digits.parse::<u128>().ok().and_then(|digits| digits.checked_mul(1 << (10 * power)));
    let (scaled, divisor) =
        scaled.zip(10_u128.checked_pow(fraction.len() as u32)).ok_or_else(too_large)?;
    if scaled % divisor != 0 {
        return Err("that is not a whole number of bytes; round it".into());
    }
    usize::try_from(scaled / divisor).map_err(|_| too_large())
}

/// Writes a size in the largest unit that it fills, with one decimal if it needs any.
pub fn format(bytes: usize) -> String {
    let power = (bytes.max(1).ilog2() as usize / 10).min(UNITS.len() - 1);
    let unit = 1_u64 << (10 * power);
    let decimals = usize::from(!(bytes as u64).is_multiple_of(unit));
    format!("{:.decimals$} {}", bytes as f64 / unit as f64, UNITS[power])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_read() {
        let sizes = [
            ("4096", 4096),
            ("64KiB", 65_536),
            (" 512 mib", 512 << 20),
            ("1.5KiB", 1536),
            ("0B", 0),
        ];
        for (text, bytes) in sizes {
            assert_eq!(parse(text), Ok(bytes), "{text}");
        }
    }

    #[test]
    fn other_text_is_refused() {
        for text in ["", "KiB", "-1", "64KB", "1e3", "0.3KiB", "1.2.3", "99999999999TiB", "６４"]
        {
            assert!(parse(text).is_err(), "{text}");
        }
    }

    #[test]
    fn sizes_are_written() {
        assert_eq!([0, 1023, 1536, 99 << 10].map(format), ["0 B", "1023 B", "1.5 KiB", "99 KiB"]);
    }
}
