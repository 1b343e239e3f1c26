use onchip_plan::{Buffer, ErrorKind, Plan, Planner, Result, Target};

pub fn planner(buffers: impl IntoIterator<Item = Buffer>) -> Planner {
    Planner::new(&Target::unbounded()).buffers(buffers)
}

pub fn solve(buffers: impl IntoIterator<Item = Buffer>) -> Plan {
    planner(buffers).solve().unwrap()
}

pub fn offset(plan: &Plan, name: &str) -> u64 {
    plan.get(name).unwrap().offset()
}

#[track_caller]
pub fn refused<T: std::fmt::Debug>(result: Result<T>, words: &str) {
    let error = result.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Invalid, "{error}");
    assert!(error.to_string().contains(words), "{words:?} is not in: {error}");
}

/// A linear congruential generator, for problems that are the same on every run.
pub struct Random(pub u64);

impl Random {
    pub fn below(&mut self, bound: u64) -> u64 {
        self.0 =
            self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (self.0 >> 33) % bound
    }
}
