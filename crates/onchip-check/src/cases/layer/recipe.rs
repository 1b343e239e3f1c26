//! The description of a layer case, and the making of its tensors.

use onchip::{DType, Tiles, WeightFormat, f16};

use crate::cases::{Answer, Arrangement};
use crate::layer::{Layer, Operation};
use crate::random::Random;
use crate::reference::layer::Codes;
use crate::tensor::{Tensor, four_axes, indices};

/// Gives the element at an index of four axes.
pub(crate) type Fill = fn(&mut Random, [usize; 4]) -> f32;

/// A change to the random parts of quantised weights.
pub(crate) type Recode = fn(&mut Codes);

pub(super) const NORMAL: Fill = |random, _| random.number();
/// Sums of their products are exact in f32, in any order.
const WHOLE: Fill = |random, _| (random.bits() & 7) as f32 - 3.0;

#[derive(Clone, Debug)]
pub(crate) struct Input {
    pub name: &'static str,
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub fill: Fill,
}

impl Input {
    pub fn tensor(&self, random: &mut Random) -> Tensor {
        let mut values = indices(&self.shape).map(|index| (self.fill)(random, index));
        Tensor::from_fn(self.dtype, &self.shape, |_| values.next().unwrap_or_default())
    }
}

/// Which of an operation's methods is called.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Form {
    /// Every result goes to memory of its own.
    #[default]
    Apart,
    /// The residual stream, or queries and keys, are changed where they are.
    InPlace,
    /// A norm does not store its residual sum.
    WithoutSum,
}

/// How quantised weights reach the library.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Source {
    Parts,
    Ggml,
}

/// Quantised weights. Their codes and zero points take every value, and their scales both signs.
#[derive(Clone, Debug)]
pub(crate) struct Quantised {
    pub format: WeightFormat,
    pub shape: [usize; 2],
    pub source: Source,
    pub edit: Recode,
}

/// A layer case. Tensors are normal and dense until a method says otherwise.
#[derive(Clone, Debug)]
pub(crate) struct LayerRecipe {
    pub operation: Operation,
    pub inputs: Vec<Input>,
    /// Stands for the input `w`.
    pub weights: Option<Quantised>,
    /// Of inputs and results, by name. The last that names a tensor, or names none, counts.
    pub arrangements: Vec<(&'static str, Arrangement)>,
    /// Changes the inputs once they are filled.
    pub edit: fn(&mut Layer),
    pub form: Form,
    pub f32_out: bool,
    pub tiles: Option<Tiles>,
    pub scratch: bool,
    /// The result must be the f64 one, rounded once.
    pub exact: bool,
    pub answers: Vec<Answer>,
    pub quick: bool,
}

/// A case's call as the reference sees it, and the codes behind its `w`.
pub(crate) struct LayerData {
    pub layer: Layer,
    pub codes: Option<Codes>,
}

impl LayerRecipe {
    pub fn new(operation: Operation) -> Self {
        Self {
            operation,
            inputs: Vec::new(),
            weights: None,
            arrangements: Vec::new(),
            edit: |_| {},
            form: Form::Apart,
            f32_out: false,
            tiles: None,
            scratch: false,
            exact: false,
            answers: Vec::new(),
            quick: false,
        }
    }

    pub fn input(self, name: &'static str, dtype: DType, shape: &[usize]) -> Self {
        self.with(|x| x.inputs.push(Input { name, dtype, shape: shape.to_vec(), fill: NORMAL }))
    }

    /// Adds a bias of this type, if there is one, to a product or a norm.
    pub fn bias(self, dtype: impl Into<Option<DType>>) -> Self {
        let width = match (&self.weights, self.inputs.get(1)) {
            (Some(weights), _) => weights.shape[0],
            (_, Some(right)) if right.name == "b" => right.shape[right.shape.len() - 1],
            (_, right) => right.map_or(0, |right| right.shape[0]),
        };
        dtype.into().into_iter().fold(self, |recipe, dtype| recipe.input("bias", dtype, &[width]))
    }

    pub fn fill(mut self, name: &str, fill: Fill) -> Self {
        let input = self.inputs.iter_mut().find(|input| input.name == name);
        input.expect("a case fills only inputs that it has").fill = fill;
        self
    }

    /// Arranges one tensor or, if `name` is empty, all.
    pub fn arranged(self, name: &'static str, arrangement: Arrangement) -> Self {
        self.with(|recipe| recipe.arrangements.push((name, arrangement)))
    }

    /// Makes every input a small whole number, and every scale a power of two, so that no sum is rounded.
    pub fn whole_numbers(mut self) -> Self {
        self.inputs.iter_mut().for_each(|input| input.fill = WHOLE);
        Self { exact: true, ..self }
    }

    pub fn codes(mut self, edit: Recode) -> Self {
        self.weights.as_mut().expect("only quantised weights have codes").edit = edit;
        self
    }

    pub fn form(self, form: Form) -> Self {
        Self { form, ..self }
    }

    pub fn f32_out(self, f32_out: bool) -> Self {
        Self { f32_out, ..self }
    }

    pub fn tiles(self, tiles: Tiles) -> Self {
        Self { tiles: Some(tiles), ..self }
    }

    pub fn scratch(self, scratch: bool) -> Self {
        Self { scratch, ..self }
    }

    pub fn quick(self, quick: bool) -> Self {
        Self { quick, ..self }
    }

    /// The first values of a result.
    pub fn answers(self, name: &'static str, values: &[f64]) -> Self {
        self.with(|x| x.answers.extend((0..).zip(values).map(|(at, &value)| (name, at, value))))
    }

    pub fn with(mut self, change: impl FnOnce(&mut Self)) -> Self {
        change(&mut self);
        self
    }

    pub fn arrangement(&self, tensor: &str) -> Arrangement {
        let named = self.arrangements.iter().rfind(|(name, _)| name.is_empty() || *name == tensor);
        named.map_or(Arrangement::Dense, |(_, arrangement)| *arrangement)
    }

    /// Whether it asks for something that a device need not have.
    pub fn is_optional(&self) -> bool {
        self.tiles.is_some() || matches!(self.operation, Operation::Int8Linear)
    }

    /// Equal for cases that are likely to share their kernels.
    pub fn kernel_key(&self) -> String {
        let dtypes: Vec<_> =
            self.inputs.iter().filter(|x| x.name != "bias").map(|x| x.dtype).collect();
        let transposed = ["a", "b"].map(|name| self.arrangement(name).is_columns());
        let [.., rows, width] = four_axes(&self.inputs[0].shape);
        let sizes = match self.operation.name() {
            "matmul" | "linear" => usize::from(rows <= 16),
            "rms_norm" | "layer_norm" | "softmax" => width.clamp(128, 16_384).next_power_of_two(),
            _ => 0,
        };
        let format = self.weights.as_ref().map(|weights| weights.format);
        format!("{:?}", (self.operation.name(), dtypes, transposed, sizes, self.tiles, format))
    }

    pub fn data(&self, random: &mut Random) -> LayerData {
        let mut inputs: Vec<_> = self.inputs.iter().map(|x| (x.name, x.tensor(random))).collect();
        let codes = self.weights.as_ref().map(|weights| weights.codes(random, self.exact));
        inputs.extend(codes.iter().map(|codes| ("w", codes.dequantised())));
        let mut layer =
            Layer { f32_out: self.f32_out, ..Layer::new(self.operation.clone(), inputs) };
        (self.edit)(&mut layer);
        LayerData { layer, codes }
    }
}

impl Quantised {
    fn codes(&self, random: &mut Random, exact: bool) -> Codes {
        let Self { format, shape: shape @ [rows, depth], .. } = *self;
        let (groups, bits) = (rows * depth.div_ceil(format.group_size()), format.bits());
        let mut codes = |count| (0..count).map(|_| random.bits() as i8 >> (8 - bits)).collect();
        let (codes, zero_points) =
            (codes(rows * depth), format.has_zero_point().then(|| codes(groups)));
        let scale = |_| {
            let size = match exact {
                true => [0.25, 0.5, 1.0][random.below(3)],
                false => (256 + random.below(1792)) as f32 / (1024 << bits) as f32,
            };
            f16::from_f32(if random.below(4) == 0 { -size } else { size })
        };
        let scales = (0..groups).map(scale).collect();
        let mut codes = Codes { format, shape, codes, scales, zero_points, multiplier: 1.0 };
        (self.edit)(&mut codes);
        codes
    }
}
