//! A layer case on a device.

use onchip::{
    Elementwise, LayerNorm, Linear, MatMul, QuantizedWeights, Report, Result, RmsNorm, Rotate,
    Softmax, View, Weights,
};

use super::quantise;
use crate::cases::{Form, LayerData, LayerRecipe};
use crate::layer::{Layer, Operation};
use crate::suite::call::{Action, Views};
use crate::suite::judge::Findings;
use crate::suite::placed::{Placed, Placer};
use crate::tensor::Tensor;

/// The inputs of a case, placed as it says.
pub(super) struct Call<'a> {
    placer: Placer<'a>,
    recipe: &'a LayerRecipe,
    layer: &'a Layer,
    inputs: Vec<Placed>,
    weights: Option<QuantizedWeights>,
}

impl<'a> Call<'a> {
    pub fn new(
        placer: Placer<'a>,
        recipe: &'a LayerRecipe,
        LayerData { layer, codes }: &'a LayerData,
        findings: &mut Findings,
    ) -> Result<Self> {
        let mut call = Self { placer, recipe, layer, inputs: Vec::new(), weights: None };
        for name in recipe.inputs.iter().map(|input| input.name) {
            if call.start_of(if name == "residual" { "sum" } else { name }).is_none() {
                call.inputs.push(call.placer(name).input(name, layer.require(name))?);
            }
        }
        if let Some((codes, weights)) = codes.as_ref().zip(recipe.weights.as_ref()) {
            call.weights = Some(quantise::upload(placer.device, codes, weights.source, findings)?);
        }
        Ok(call)
    }

    /// What a result holds beforehand, if it is changed in place.
    pub fn start_of(&self, result: &str) -> Option<&Tensor> {
        let input = match result {
            "sum" => "residual",
            "q" | "k" => result,
            _ => return None,
        };
        self.layer.input(input).filter(|_| self.recipe.form == Form::InPlace)
    }

    pub fn outputs(&self) -> Result<Vec<Placed>> {
        let results = self.layer.results().into_iter();
        let stored =
            results.filter(|(name, ..)| *name != "sum" || self.recipe.form != Form::WithoutSum);
        let place = |(name, dtype, shape): (_, _, Vec<_>)| match self.start_of(name) {
            Some(start) => self.placer(name).input(name, start),
            None => self.placer(name).output(name, dtype, &shape),
        };
        stored.map(place).collect()
    }

    pub fn launch(&self, outputs: &mut [Placed], action: Action) -> Result<Report> {
        let (device, mut views) = (self.placer.device, Views::new(outputs)?);
        // The builders have these methods in common, but no trait.
        macro_rules! finish {
            ($call:expr) => {
                match action {
                    Action::Prepare => $call.prepare(device, views.require("out").view()),
                    Action::Run => $call.run_into(device, views.require("out")),
                }
            };
        }
        macro_rules! product {
            ($call:expr) => {{
                let mut call = $call.tiles(self.recipe.tiles.unwrap_or_default());
                if let Some(bias) = self.input("bias")? {
                    call = call.bias(bias);
                }
                if let Some(scratch) = views.take("scratch") {
                    call = call.scratch(scratch);
                }
                finish!(call)
            }};
        }
        macro_rules! norm {
            ($call:expr) => {{
                let call =
                    self.input("residual")?.map_or($call, |residual| $call.residual(residual));
                match (views.take("sum"), self.recipe.form, action) {
                    (Some(sum), Form::InPlace, Action::Prepare) => {
                        finish!(call.residual(sum.view()))
                    }
                    (Some(sum), Form::InPlace, _) => {
                        call.run_updating(device, views.require("out"), sum)
                    }
                    (Some(sum), _, Action::Run) => {
                        call.run_into_with_sum(device, views.require("out"), sum)
                    }
                    _ => finish!(call),
                }
            }};
        }
        let view =
            |name| self.input(name).map(|view| view.expect("a case has its operation's inputs"));
        match &self.layer.operation {
            Operation::MatMul => product!(MatMul::new(view("a")?, view("b")?)),
            operation @ (Operation::Linear | Operation::Int8Linear) => {
                let w = match &self.weights {
                    Some(weights) => Weights::from(weights),
                    None => view("w")?.into(),
                };
                product!(
                    Linear::new(view("x")?, w)
                        .int8_activations(matches!(operation, Operation::Int8Linear))
                )
            }
            &Operation::RmsNorm(eps) => {
                let call = RmsNorm::new(view("x")?, view("weight")?).eps(eps);
                norm!(call)
            }
            &Operation::LayerNorm(eps) => {
                let call = LayerNorm::new(view("x")?, view("weight")?).eps(eps);
                let call = self.input("bias")?.map_or(call, |bias| call.bias(bias));
                norm!(call)
            }
            Operation::Softmax => finish!(Softmax::new(view("x")?)),
            Operation::Silu => finish!(Elementwise::silu(view("x")?)),
            Operation::Swiglu => finish!(Elementwise::swiglu(view("gate")?, view("up")?)),
            Operation::Add => finish!(Elementwise::add(view("a")?, view("b")?)),
            Operation::Mul => finish!(Elementwise::mul(view("a")?, view("b")?)),
            Operation::Rotate(rope) => {
                let (call, q) = (Rotate::new(rope, view("positions")?), views.require("q"));
                match (self.input("q")?, action) {
                    (x, Action::Prepare) => call.prepare(device, x.unwrap_or(q.view()), q.view()),
                    (Some(x), Action::Run) => call.run_into(device, x, q),
                    (None, Action::Run) => call.run_in_place(device, q, views.require("k")),
                }
            }
        }
    }

    fn input(&self, name: &str) -> Result<Option<View<'_>>> {
        self.inputs.iter().find(|input| input.name == name).map(Placed::view).transpose()
    }

    fn placer(&self, tensor: &str) -> Placer<'a> {
        Placer { arrangement: self.recipe.arrangement(tensor), ..self.placer }
    }
}
