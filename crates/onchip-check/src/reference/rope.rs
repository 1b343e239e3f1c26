//! Rotary position embeddings, with angles in f64.

use onchip::Rope;

/// Turns the leading elements of a head by a position.
pub(crate) fn turn(head: &mut [f64], rope: &Rope, position: i64) {
    let gain = f64::from(rope.gain());
    for (pair, frequency) in rope.frequencies().iter().enumerate() {
        let (first, second) = pair_of(rope, pair);
        let (sin, cos) = (position as f64 * frequency).sin_cos();
        let (x, y) = (head[first], head[second]);
        (head[first], head[second]) = (gain * (x * cos - y * sin), gain * (y * cos + x * sin));
    }
}

/// The two elements of a head that turn together.
pub(super) fn pair_of(rope: &Rope, pair: usize) -> (usize, usize) {
    let pairs = rope.frequencies().len();
    if rope.is_interleaved() { (2 * pair, 2 * pair + 1) } else { (pair, pairs + pair) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn known_angles_and_pairings() {
        let turned = |interleaved, position| {
            let mut head = [1.0, 0.0, 0.0, 0.0, 7.0];
            turn(&mut head, &Rope::new(4, 1e4).unwrap().interleaved(interleaved), position);
            head.map(|x| (x * 1e4).round() / 1e4)
        };
        assert_eq!(turned(true, 1), [0.5403, 0.8415, 0.0, 0.0, 7.0]);
        assert_eq!(turned(false, 1), [0.5403, 0.0, 0.8415, 0.0, 7.0]);
        assert_eq!(turned(false, 257)[0], 0.8193);
        assert_eq!(turned(true, 1_000_000)[..2], [0.9368, -0.35]);
    }
}
