//! Seeded fuzzing of readers: whole files are spoiled a little, and must be read or refused without a panic.

use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::random::Random;

/// What stands in for a word or a number of a text.
const WORDS: [&str; 24] = [
    "0",
    "1",
    "2",
    "3",
    "-1",
    "0.5",
    "255",
    "65536",
    "2147483647",
    "2147483648",
    "4294967296",
    "9223372036854775807",
    "9223372036854775808",
    "18446744073709551615",
    "1e308",
    "1e-320",
    "nan",
    "null",
    "true",
    "[]",
    "{}",
    "\"\"",
    "é日",
    "",
];

/// Gives `read` spoiled copies of the samples, `rounds` in all, and returns how many of them it accepted.
///
/// `ONCHIP_FUZZ_SEED` gives other copies, and `ONCHIP_FUZZ_EFFORT` multiplies the rounds.
///
/// # Panics
/// If `read` does, with the copy. Also if it refuses a sample, or no copy, since such a run shows nothing.
pub fn fuzz(
    samples: &[impl AsRef<[u8]>],
    rounds: usize,
    mut read: impl FnMut(&[u8]) -> bool,
) -> usize {
    let setting = |name, usual| std::env::var(name).map_or(usual, |text| text.parse().expect(name));
    let (seed, rounds) =
        (setting("ONCHIP_FUZZ_SEED", 0), rounds * setting("ONCHIP_FUZZ_EFFORT", 1));
    let shown = |bytes: &[u8]| bytes[..bytes.len().min(4000)].escape_ascii().to_string();
    for sample in samples.iter().map(AsRef::as_ref) {
        assert!(read(sample), "a whole sample was refused: {}", shown(sample));
    }
    let (mut random, mut accepted) = (Random::new(seed as u64), 0);
    for round in 0..rounds {
        let mut bytes = samples[round % samples.len()].as_ref().to_vec();
        let is_text = std::str::from_utf8(&bytes).is_ok_and(|text| !text.contains('\0'));
        for _ in 0..random.size(3) {
            match is_text && !random.one_in(5) {
                true => replace_word(&mut bytes, &mut random),
                false => spoil_bytes(&mut bytes, &mut random),
            }
        }
        match catch_unwind(AssertUnwindSafe(|| read(&bytes))) {
            Ok(outcome) => accepted += usize::from(outcome),
            Err(_) => panic!("round {round} of seed {seed} failed on: {}", shown(&bytes)),
        }
    }
    assert!(accepted < rounds, "nothing was refused");
    accepted
}

/// Keeps the syntax whole, as a rule, and so gets past the parser to the checks behind it.
fn replace_word(bytes: &mut Vec<u8>, random: &mut Random) {
    let is_letter = |byte: &u8| byte.is_ascii_alphanumeric() || b"_.".contains(byte);
    let (mut words, mut start) = (Vec::new(), 0);
    for run in bytes.chunk_by(|a, b| is_letter(a) == is_letter(b)) {
        words.extend(is_letter(&run[0]).then_some(start..start + run.len()));
        start += run.len();
    }
    let is_number = |word: &std::ops::Range<usize>| bytes[word.start].is_ascii_digit();
    if words.iter().any(is_number) && !random.one_in(3) {
        words.retain(is_number);
    }
    if !words.is_empty() {
        let [word, other] = [(); 2].map(|()| words[random.below(words.len())].clone());
        let new = if random.one_in(3) { bytes[other].to_vec() } else { random.pick(&WORDS).into() };
        bytes.splice(word, new);
    }
}

fn spoil_bytes(bytes: &mut Vec<u8>, random: &mut Random) {
    if bytes.is_empty() {
        return;
    }
    // A file's start is small, but holds most of its numbers.
    let reach = random.pick(&[60, 200, usize::MAX]).min(bytes.len());
    let (at, other) = (random.below(reach), random.below(bytes.len()));
    let end = bytes.len().min(at + random.size(40));
    match random.below(8) {
        0 | 1 => bytes[at] ^= 1 << random.below(8),
        2 => bytes[at] = random.bits() as u8,
        3 | 4 => {
            let edges =
                [0, 1, 2, random.below(24) as u32, 1024, 1 << 20, 1 << 29, 1 << 31, u32::MAX];
            let word = bytes[at / 4 * 4..].iter_mut().zip(random.pick(&edges).to_le_bytes());
            word.for_each(|(byte, new)| *byte = new);
        }
        5 => bytes.truncate(other),
        6 => drop(bytes.drain(at..end)),
        _ => drop(bytes.splice(other..other, bytes[at..end].to_vec())),
    }
}
