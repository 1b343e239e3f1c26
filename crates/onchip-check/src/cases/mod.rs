//! The cases of the suite, as data.

mod arrangement;
mod cover;
mod hard;
mod merge;
mod pairs;
mod recipe;
mod shapes;
#[cfg(test)]
mod tests;
mod variants;

use onchip::DType;

pub(crate) use arrangement::Arrangement;
pub(crate) use merge::MergeRecipe;
pub(crate) use recipe::{Answer, BadOffsets, Recipe, Staging};

const FLOATS: [DType; 3] = [DType::BF16, DType::F16, DType::F32];

/// What a case does.
#[derive(Clone, Debug)]
pub(crate) enum Kind {
    Attention(Box<Recipe>),
    Merge(MergeRecipe),
    /// So many one-token sequences that scratch memory, padded to whole tiles, passes 2^31 elements.
    WideBatch,
}

impl From<Recipe> for Kind {
    fn from(recipe: Recipe) -> Self {
        Self::Attention(Box::new(recipe))
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Case {
    /// `group/what`, with no spaces.
    pub name: String,
    pub kind: Kind,
    /// Part of the small subset that still touches every option.
    pub quick: bool,
}

impl Case {
    fn new(name: impl Into<String>, kind: impl Into<Kind>) -> Self {
        Self { name: name.into(), kind: kind.into(), quick: false }
    }

    fn quick(self, quick: bool) -> Self {
        Self { quick, ..self }
    }

    /// Whether it looks for races: it is run many times, and on a GPU also without memory reuse.
    pub fn is_about_bits(&self) -> bool {
        self.name.starts_with("same-bits/")
    }
}

/// Every case, simplest first, since a fault may end the run.
pub(crate) fn all() -> Vec<Case> {
    [shapes::cases(), variants::cases(), pairs::cases(), merge::cases(), hard::cases()].concat()
}
