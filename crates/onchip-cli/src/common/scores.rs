//! The flags that say what attention does to its scores.

use onchip::Align;
use onchip_check::Options;

/// For clap: `#[command(flatten)]`.
#[derive(clap::Args, Clone, Copy, Debug)]
pub struct ScoreArgs {
    /// Hide the keys after the diagonal
    #[arg(long)]
    causal: bool,
    /// Which corner of the score matrix the diagonal runs through
    #[arg(long, value_enum, default_value_t = Corner::BottomRight)]
    align: Corner,
    /// Keep L keys before the diagonal and R after it; -1 keeps all
    #[arg(long, value_name = "L,R", value_parser = window, allow_hyphen_values = true)]
    window: Option<(Option<usize>, Option<usize>)>,
    /// Multiply q.k by this [default: 1/sqrt(head size)]
    #[arg(long, value_parser = scale, allow_hyphen_values = true)]
    scale: Option<f32>,
    /// Replace each score s with CAP * tanh(s / CAP)
    #[arg(long, value_name = "CAP", value_parser = softcap, allow_hyphen_values = true)]
    softcap: Option<f32>,
    /// Make the backward pass give the same bits every time
    #[arg(long)]
    deterministic: bool,
    /// Give each token the same bits whatever shares its batch
    #[arg(long)]
    batch_invariant: bool,
}

#[derive(clap::ValueEnum, Clone, Copy, Debug)]
enum Corner {
    BottomRight,
    TopLeft,
}

impl ScoreArgs {
    pub fn options(&self) -> Options {
        let mut options = Options::default();
        options.causal = self.causal;
        options.align = match self.align {
            Corner::BottomRight => Align::BottomRight,
            Corner::TopLeft => Align::TopLeft,
        };
        options.window = self.window.unwrap_or_default();
        options.scale = self.scale;
        options.softcap = self.softcap;
        options.deterministic = self.deterministic;
        options.batch_invariant = self.batch_invariant;
        options
    }
}

fn window(text: &str) -> Result<(Option<usize>, Option<usize>), &'static str> {
    let side = |text: &str| match text.trim() {
        "-1" => Some(None),
        keys => keys.parse().ok().map(Some),
    };
    let sides = text.split_once(',').and_then(|(left, right)| side(left).zip(side(right)));
    sides.ok_or("give the keys to keep on the left and the right, as in 1023,0; -1 keeps all")
}

fn scale(text: &str) -> Result<f32, &'static str> {
    number(text, f32::is_finite).ok_or("give a finite number")
}

fn softcap(text: &str) -> Result<f32, &'static str> {
    number(text, |cap| cap.is_normal() && cap > 0.0)
        .ok_or("give a finite number above 0, or leave the flag out for no cap")
}

pub fn probability(text: &str) -> Result<f32, &'static str> {
    number(text, |p| (0.0..1.0).contains(&p))
        .ok_or("give a probability that is at least 0 and below 1")
}

fn number(text: &str, allowed: fn(f32) -> bool) -> Option<f32> {
    text.trim().parse().ok().filter(|&number| allowed(number))
}
