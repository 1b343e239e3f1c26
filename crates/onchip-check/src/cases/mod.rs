//! The cases of the suite, as data.

mod append;
mod arrangement;
mod cache;
mod cover;
mod drawn;
mod fp8;
mod hard;
mod int8;
mod invariance;
mod layer;
mod merge;
mod pairs;
mod recipe;
mod serving;
mod shapes;
mod size;
#[cfg(test)]
mod tests;
mod variants;

use std::ops::Range;

use onchip::DType;

pub(crate) use append::AppendRecipe;
pub(crate) use arrangement::Arrangement;
pub(crate) use layer::{Form, LayerData, LayerRecipe, QuantiseRecipe, Source};
pub(crate) use merge::MergeRecipe;
pub(crate) use recipe::{Answer, BadOffsets, Lengths, Recipe, Staging};

const FLOATS: [DType; 3] = [DType::BF16, DType::F16, DType::F32];

/// What a case does.
#[derive(Clone, Debug)]
pub(crate) enum Kind {
    Attention(Box<Recipe>),
    Merge(MergeRecipe),
    Append(Box<AppendRecipe>),
    /// Named calls in which a token must always get the same bits. The first is held to the reference.
    Invariance(Vec<(&'static str, Recipe)>),
    /// So many one-token sequences that scratch memory, padded to whole tiles, passes 2^31 elements.
    WideBatch,
    Layer(Box<LayerRecipe>),
    Quantise(QuantiseRecipe),
}

impl From<Recipe> for Kind {
    fn from(recipe: Recipe) -> Self {
        Self::Attention(Box::new(recipe))
    }
}

impl From<LayerRecipe> for Kind {
    fn from(recipe: LayerRecipe) -> Self {
        Self::Layer(Box::new(recipe))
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

    /// The attention calls that it makes.
    pub fn attention_recipes(&self) -> Vec<&Recipe> {
        match &self.kind {
            Kind::Attention(recipe) => vec![recipe],
            Kind::Invariance(calls) => calls.iter().map(|(_, recipe)| recipe).collect(),
            _ => Vec::new(),
        }
    }

    /// Whether any device but a CPU may refuse it.
    pub fn is_for_a_cpu(&self) -> bool {
        self.name.starts_with("int8/")
    }

    /// Whether it looks for races: it is run many times, and on a GPU also without memory reuse.
    pub fn is_about_bits(&self) -> bool {
        self.name.contains("same-bits/")
    }

    /// Whether it asks for something that no device is bound to have, so that any refusal is a skip.
    pub fn is_optional(&self) -> bool {
        matches!(&self.kind, Kind::Layer(recipe) if recipe.is_optional())
    }
}

/// Every listed case, simplest first, since a fault may end the run.
pub(crate) fn all() -> Vec<Case> {
    let plain = [shapes::cases(), variants::cases(), pairs::cases(), merge::cases(), hard::cases()];
    let serving = [serving::cases(), append::cases(), invariance::cases(), fp8::cases()];
    [plain.concat(), serving.concat(), int8::cases(), layer::cases()].concat()
}

/// The cases that are drawn from these seeds.
pub(crate) fn drawn(seeds: Range<u64>) -> Vec<Case> {
    drawn::cases(seeds)
}
