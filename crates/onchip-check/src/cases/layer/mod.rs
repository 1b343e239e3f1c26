//! Cases for the rest of a transformer layer.
//!
//! A GPU compiles a kernel for each mix of types and options, so the groups take turns with those rather than
//! try them all, and spend their numbers on sizes, which cost no compile.

pub(super) mod drawn;
mod elementwise;
mod hard;
mod matmul;
mod norm;
mod quantised;
mod recipe;
mod rope;

pub(crate) use quantised::QuantiseRecipe;
pub(crate) use recipe::{Form, LayerData, LayerRecipe, Source};

use super::Case;

/// Named recipes.
type Group = Vec<(String, LayerRecipe)>;

pub(super) fn cases() -> Vec<Case> {
    let named = |(group, recipes): (&str, Group)| {
        let case = |(what, recipe): (String, LayerRecipe)| {
            let quick = recipe.quick;
            Case::new(format!("layer/{group}/{what}"), recipe).quick(quick)
        };
        recipes.into_iter().map(case).collect::<Vec<_>>()
    };
    let groups = [
        ("elementwise", elementwise::cases()),
        ("norm", norm::norms()),
        ("softmax", norm::softmaxes()),
        ("rope", rope::cases()),
        ("matmul", matmul::cases()),
        ("quantised", quantised::cases()),
        ("same-bits", [matmul::same_bits(), quantised::same_bits()].concat()),
        ("hard", hard::cases()),
        ("huge", hard::huge()),
    ];
    quantised::quantiser().into_iter().chain(groups.into_iter().flat_map(named)).collect()
}

/// The item whose turn it is.
fn turn<T: Copy>(items: &[T], turn: usize) -> T {
    items[turn % items.len()]
}

/// Sizes as they appear in a name.
fn sizes(shape: &[usize]) -> String {
    let sizes: Vec<_> = shape.iter().map(usize::to_string).collect();
    if sizes.is_empty() { "scalar".into() } else { sizes.join("x") }
}
