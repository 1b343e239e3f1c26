//! One sort for the whole crate.
//!
//! The standard sorts are compiled anew for every closure, and a few dozen of them double the crate's build time.

/// A rank that orders by `first`, then by `second`.
pub(crate) const fn pair(first: u64, second: u64) -> u128 {
    (first as u128) << 64 | second as u128
}

#[inline(never)]
fn sort_ranks(ranks: &mut [(u128, usize)]) {
    ranks.sort_unstable();
}

pub(crate) trait SortByRank<T> {
    /// Sorts by rising rank. Equal items keep their order.
    fn sort_by_rank<R: Into<u128>>(&mut self, rank: impl Fn(&T) -> R);
}

impl<T> SortByRank<T> for [T] {
    fn sort_by_rank<R: Into<u128>>(&mut self, rank: impl Fn(&T) -> R) {
        if self.len() < 2 {
            return;
        }
        let mut ranks = Vec::with_capacity(self.len());
        for (index, item) in self.iter().enumerate() {
            ranks.push((rank(item).into(), index));
        }
        sort_ranks(&mut ranks);
        // Follow each cycle of the permutation once.
        for start in 0..self.len() {
            let mut at = start;
            loop {
                let source = std::mem::replace(&mut ranks[at].1, at);
                if source == start || source == at {
                    break;
                }
                self.swap(at, source);
                at = source;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::SortByRank;

    proptest::proptest! {
        #[test]
        fn it_agrees_with_the_stable_sort(mut items: Vec<u8>) {
            let mut expected = items.clone();
            expected.sort_by_key(|item| item % 7);
            items.sort_by_rank(|item| item % 7);
            assert_eq!(items, expected);
        }
    }
}
