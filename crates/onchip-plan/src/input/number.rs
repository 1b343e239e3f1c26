//! Whole numbers and sizes, as people and spreadsheets write them.

use std::fmt;

use serde::de::{self, Deserialize, Deserializer};

use crate::{Error, Result};

/// The number without a fraction such as `.0` or `,00`. In `1.000` and `1.024.000` the zeros are not one.
fn without_zero_fraction(number: &str) -> &str {
    let Some(at) = number.rfind(['.', ',']) else { return number };
    let (integer, mark, fraction) = (&number[..at], &number[at..=at], &number[at + 1..]);
    let could_be_thousands = fraction.len() == 3 && (integer.len() <= 3 || integer.contains(mark));
    if fraction.bytes().all(|digit| digit == b'0') && !could_be_thousands {
        integer
    } else {
        number
    }
}

/// The digits, decimal places and power of ten of a number such as `1.024E+03`.
fn scientific(number: &str) -> Option<(u64, u32, u32)> {
    let (mantissa, power) = number.split_once(['e', 'E'])?;
    let (integer, fraction) = mantissa.split_once(['.', ',']).unwrap_or((mantissa, ""));
    Some((format!("{integer}{fraction}").parse().ok()?, fraction.len() as u32, power.parse().ok()?))
}

/// Reads a whole number, which may have separators between thousands or a fraction of zeros.
///
/// `1,024` is read only if `comma_groups`, and `1.024` never: either could be a fraction.
pub(super) fn whole(text: &str, comma_groups: bool) -> Result<u64> {
    let refuse = |why: &str| Err(Error::invalid(format!("{text:?} {why}")));
    let bare = text
        .trim()
        .trim_start_matches('+')
        .replace([' ', '\u{a0}', '\u{202f}', '\u{2009}', '_', '\'', '’'], "");
    if let Some(number) =
        bare.strip_prefix("0x").and_then(|digits| u64::from_str_radix(digits, 16).ok())
    {
        return Ok(number);
    }
    if bare.starts_with(['-', '−']) {
        return refuse("is negative: steps and sizes count from 0");
    }
    if let Some((digits, decimals, power)) = scientific(&bare) {
        return match power.checked_sub(decimals) {
            // A spreadsheet shows 1048576 as 1.05E+06.
            Some(1..) if decimals > 1 && digits > 0 => {
                refuse("may have been rounded: write all of its digits")
            }
            Some(zeros) => 10u64
                .checked_pow(zeros)
                .and_then(|scale| digits.checked_mul(scale))
                .map_or_else(|| refuse("is too large"), Ok),
            None => match 10u64.checked_pow(decimals - power) {
                Some(scale) if digits.is_multiple_of(scale) => Ok(digits / scale),
                _ => refuse("is not a whole number"),
            },
        };
    }
    let integer = without_zero_fraction(&bare);
    let groups: Vec<&str> = integer.split(['.', ',']).collect();
    let is_digits =
        |group: &&str| !group.is_empty() && group.bytes().all(|digit| digit.is_ascii_digit());
    let is_grouped = groups.len() == 1
        || groups[0].len() <= 3
            && groups[1..].iter().all(|group| group.len() == 3)
            && !(integer.contains('.') && integer.contains(','));
    if !groups.iter().all(is_digits) || !is_grouped {
        return refuse("is not a whole number");
    }
    if groups.len() == 2 && integer.len() == bare.len() && !(comma_groups && integer.contains(','))
    {
        return refuse("could be a fraction: write it without a separator");
    }
    groups.concat().parse().or_else(|_| refuse("is too large"))
}

/// Reads a whole number of bytes, KiB, MiB, GiB or TiB.
pub(super) fn size(text: &str, comma_groups: bool) -> Result<u64> {
    let lower = text.trim().to_ascii_lowercase();
    if lower.starts_with("0x") {
        return whole(&lower, comma_groups);
    }
    let digits = lower.trim_end_matches(|c: char| c.is_ascii_alphabetic());
    let shift = match &lower[digits.len()..] {
        _ if digits.is_empty() => return whole(text, comma_groups),
        "" | "b" | "bytes" => 0,
        "kib" => 10,
        "mib" => 20,
        "gib" => 30,
        "tib" => 40,
        _ => {
            return Err(Error::invalid(format!(
                "{text:?} has an unknown unit: use bytes, KiB, MiB or GiB"
            )));
        }
    };
    whole(text.trim()[..digits.len()].trim(), comma_groups)?
        .checked_mul(1 << shift)
        .ok_or_else(|| Error::invalid(format!("{text:?} is too large")))
}

/// A size in a description: `4096` or `"64KiB"`.
#[derive(Clone, Copy, Debug)]
pub(super) struct Size(pub u64);

impl<'de> Deserialize<'de> for Size {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Visitor;

        impl de::Visitor<'_> for Visitor {
            type Value = Size;

            fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str("a size such as 4096 or \"64KiB\"")
            }

            fn visit_u64<E: de::Error>(self, bytes: u64) -> Result<Size, E> {
                Ok(Size(bytes))
            }

            fn visit_i64<E: de::Error>(self, bytes: i64) -> Result<Size, E> {
                self.visit_str(&bytes.to_string())
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<Size, E> {
                size(text, false).map(Size).map_err(E::custom)
            }
        }

        deserializer.deserialize_any(Visitor)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_what_is_certain() {
        for text in [
            "1024",
            " +1024 ",
            "1 024",
            "1,024",
            "1024.0",
            "1024,00",
            "1024.000",
            "1,024.00",
            "1.024,0",
            "0x400",
            "1.024E+03",
            "1.02400e3",
            "1KiB",
            "1 kib",
        ] {
            assert_eq!(size(text, true), Ok(1024), "{text}");
        }
        assert_eq!(size("1.048.000", false), Ok(1_048_000));
        assert_eq!(size("1,000", true), Ok(1000));
        assert_eq!(size("1e+05", true), Ok(100_000));
    }

    #[test]
    fn refuses_what_is_not() {
        for text in [
            "",
            "1.024",
            "1.000",
            "1,024",
            "1.5",
            "-4",
            "1.05E+06",
            "4KB",
            "ten",
            "1,02,4",
            "1,024.500",
            "99999999999999999999",
        ] {
            assert!(size(text, false).is_err(), "{text}");
        }
    }
}
