//! `--time-budget` and `--energy-budget`: whether there is enough left for another step.

use std::time::{Duration, Instant};

use onchip::{Device, EnergyMeter};

use crate::common::{Error, Result};

/// Reading a counter can take as long as a GPU's token does, and NVML's moves no faster than this.
const READ_EVERY: Duration = Duration::from_millis(100);

/// For clap: `#[command(flatten)]`.
#[derive(clap::Args)]
pub struct AllowanceArgs {
    /// Stop before the prompt and the new tokens have taken longer than this
    #[arg(long, value_name = "SECONDS", value_parser = positive)]
    time_budget: Option<f64>,
    /// Stop before the processor or the card has used more energy than this, for all programs together
    #[arg(long, value_name = "JOULES", value_parser = positive)]
    energy_budget: Option<f64>,
}

fn positive(text: &str) -> Result<f64, &'static str> {
    let number = text.trim().parse().ok().filter(|x: &f64| x.is_finite() && *x > 0.0);
    number.ok_or("give a number above 0, with no unit")
}

/// The budget that ran out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Spent {
    Time,
    Energy,
}

impl AllowanceArgs {
    pub fn check(&self, device: &Device) -> Result<()> {
        if self.energy_budget.is_some() && EnergyMeter::start(device).is_none() {
            return Err(Error::input(format!(
                "--energy-budget: {} has no energy counter that this process may read (RAPL often needs root); use --time-budget",
                device.id()
            )));
        }
        Ok(())
    }

    pub fn start(&self, device: &Device) -> Allowance {
        let ledger =
            Ledger { seconds: self.time_budget, joules: self.energy_budget, ..Ledger::default() };
        Allowance { meter: EnergyMeter::start(device), start: Instant::now(), ledger }
    }
}

pub struct Allowance {
    start: Instant,
    meter: Option<EnergyMeter>,
    ledger: Ledger,
}

impl Allowance {
    pub fn is_limited(&self) -> bool {
        self.ledger.seconds.or(self.ledger.joules).is_some()
    }

    /// Asks to feed so many tokens.
    pub fn ask(&mut self, tokens: usize) -> Option<Spent> {
        let now = self.start.elapsed().as_secs_f64();
        // With no budget it is read only so that it cannot go round unseen.
        let every = if self.ledger.joules.is_some() { READ_EVERY } else { 100 * READ_EVERY };
        if now - self.ledger.read_at >= every.as_secs_f64() {
            (self.ledger.read_at, self.ledger.used) = (now, self.joules());
        }
        self.ledger.ask(now, tokens)
    }

    /// Since the start, if the device has a counter.
    pub fn joules(&mut self) -> Option<f64> {
        self.meter.as_mut()?.joules()
    }

    pub fn elapsed(&self) -> Duration {
        self.start.elapsed()
    }
}

/// Times are seconds since the start.
#[derive(Default)]
struct Ledger {
    seconds: Option<f64>,
    joules: Option<f64>,
    /// When the last step began, and its tokens.
    step: Option<(f64, usize)>,
    /// When the meter was last read, if not 0, and what it said unless it failed.
    read_at: f64,
    used: Option<f64>,
}

impl Ledger {
    /// A step is expected to go at the pace of the one before, and at the mean power so far.
    fn ask(&mut self, now: f64, tokens: usize) -> Option<Spent> {
        let (began, before) = self.step.replace((now, tokens))?;
        let end = now + (now - began) * tokens as f64 / before as f64;
        // A counter that has failed can no longer show that the budget is kept.
        let passes = |most| self.used.is_none_or(|used| used * end / self.read_at > most);
        if self.seconds.is_some_and(|most| end > most) {
            Some(Spent::Time)
        } else {
            (self.read_at > 0.0 && self.joules.is_some_and(passes)).then_some(Spent::Energy)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The steps that are allowed, when each takes a second at 10 watts.
    fn steps(mut ledger: Ledger) -> (usize, Spent) {
        let ask = |step: usize| {
            (ledger.read_at, ledger.used) = (step as f64, Some(10.0 * step as f64));
            Some((step, ledger.ask(step as f64, 1)?))
        };
        (0..100).find_map(ask).unwrap()
    }

    #[test]
    fn the_step_that_would_pass_a_budget_is_not_taken() {
        let ledger = |seconds, joules| Ledger { seconds, joules, ..Ledger::default() };
        assert_eq!(steps(ledger(Some(4.5), Some(100.0))), (4, Spent::Time));
        assert_eq!(steps(ledger(Some(9.0), Some(35.0))), (3, Spent::Energy));
        assert_eq!(steps(ledger(None, Some(0.1))), (1, Spent::Energy));
    }

    #[test]
    fn a_counter_that_fails_ends_an_energy_budget() {
        let mut ledger = Ledger { joules: Some(1e9), read_at: 1.0, ..Ledger::default() };
        assert_eq!([ledger.ask(0.0, 1), ledger.ask(1.0, 1)], [None, Some(Spent::Energy)]);
    }
}
