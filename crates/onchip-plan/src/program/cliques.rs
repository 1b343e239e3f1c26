//! Turns a graph of conflicts into moments, at each of which some buffers are all live.

/// Steps spent listing maximal cliques, of which there can be exponentially many.
const MAX_STEPS: usize = 4096;

struct Lister<'a> {
    conflicts: &'a [Vec<bool>],
    found: Vec<Vec<usize>>,
    steps: usize,
}

impl Lister<'_> {
    /// Bron and Kerbosch's listing, with a pivot.
    fn extend(&mut self, clique: &mut Vec<usize>, mut open: Vec<usize>, mut closed: Vec<usize>) {
        self.steps += 1 + open.len() * open.len() / 1024;
        let conflicts = self.conflicts;
        let degree = |vertex: usize| open.iter().filter(|&&other| conflicts[vertex][other]).count();
        let Some(pivot) = open.iter().chain(&closed).copied().max_by_key(|&vertex| degree(vertex))
        else {
            return self.found.push(clique.clone());
        };
        for vertex in open.clone().into_iter().filter(|&vertex| !conflicts[pivot][vertex]) {
            if self.steps >= MAX_STEPS {
                return;
            }
            let near = |set: &[usize]| {
                set.iter().copied().filter(|&other| conflicts[vertex][other]).collect()
            };
            clique.push(vertex);
            self.extend(clique, near(&open), near(&closed));
            clique.pop();
            open.retain(|&other| other != vertex);
            closed.push(vertex);
        }
    }
}

/// Sets of `members` that all conflict with each other. Every member and every conflict is in at least one.
///
/// If there are too many to list, those of the earliest members are among the ones that are.
pub(crate) fn cliques(conflicts: &[Vec<bool>], members: &[usize]) -> Vec<Vec<usize>> {
    let mut lister = Lister { conflicts, found: Vec::new(), steps: 0 };
    lister.extend(&mut Vec::new(), members.to_vec(), Vec::new());
    let mut found = lister.found;

    if lister.steps >= MAX_STEPS {
        let mut covered = vec![vec![false; conflicts.len()]; conflicts.len()];
        found.clear();
        for (&first, &second) in
            members.iter().flat_map(|first| members.iter().map(move |second| (first, second)))
        {
            if covered[first][second] || first != second && !conflicts[first][second] {
                continue;
            }
            let mut clique = vec![first];
            for &other in [&second].into_iter().chain(members) {
                if clique.iter().all(|&member| conflicts[member][other]) {
                    clique.push(other);
                }
            }
            clique.iter().for_each(|&a| clique.iter().for_each(|&b| covered[a][b] = true));
            found.push(clique);
        }
    }
    // In this order a buffer's moments tend to be adjacent, which the solver likes.
    found.iter_mut().for_each(|clique| clique.sort_unstable());
    found.sort_unstable();
    found
}
