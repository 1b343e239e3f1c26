//! Cases for dense products. Names give sizes as M x N x K, and `t` marks a factor that is stored transposed.

use onchip::DType::{self, BF16, F16, F32};
use onchip::Tiles;

use super::{Group, LayerRecipe, sizes, turn};
use crate::cases::Arrangement::{self, Columns, Dense, Pitched, PitchedColumns};
use crate::cases::FLOATS;
use crate::layer::Operation;

/// The types of the left and the right factor.
type Mix = [DType; 2];

pub(super) const MIXES: [Mix; 5] = [[BF16; 2], [F16; 2], [F32; 2], [F32, BF16], [F32, F16]];
const TRANSPOSES: [&str; 4] = ["nt", "nn", "tn", "tt"];
const BIASES: [Option<DType>; 4] = [None, Some(BF16), Some(F32), Some(F16)];

/// With `b` stored as a linear layer's weights are.
pub(super) fn matmul(mix: Mix, [m, n, k]: [usize; 3]) -> LayerRecipe {
    batched(mix, &[m, k], &[k, n])
}

pub(super) fn batched([left, right]: Mix, a: &[usize], b: &[usize]) -> LayerRecipe {
    let recipe = LayerRecipe::new(Operation::MatMul).input("a", left, a).input("b", right, b);
    recipe.arranged("b", Columns)
}

fn linear([left, right]: Mix, x: &[usize], outputs: usize) -> LayerRecipe {
    let w = [outputs, x[x.len() - 1]];
    LayerRecipe::new(Operation::Linear).input("x", left, x).input("w", right, &w)
}

/// `pitched` aligns every row, whatever its length.
fn stored(recipe: LayerRecipe, transposes: &str, pitched: bool) -> LayerRecipe {
    let [plain, transposed] = if pitched { [Pitched, PitchedColumns] } else { [Dense, Columns] };
    let factors = ["a", "b"].into_iter().zip(transposes.chars());
    factors.fold(recipe.arranged("out", plain), |recipe, (name, letter)| {
        recipe.arranged(name, if letter == 't' { transposed } else { plain })
    })
}

fn name([left, right]: Mix, what: &str, shape: &[usize]) -> String {
    let types = if left == right { left.to_string() } else { format!("{left}-by-{right}") };
    format!("{types}-{what}-{}", sizes(shape))
}

pub(super) fn cases() -> Group {
    [transposes(), edges(), few_rows(), batches(), strides(), large(), tiles(), linears()].concat()
}

/// Sizes that are whole vectors but not whole tiles, odd ones in aligned rows, and odd ones with no alignment.
fn transposes() -> Group {
    let mut cases = Group::new();
    for (first, mix) in MIXES.into_iter().enumerate() {
        for (second, transposes) in TRANSPOSES.into_iter().enumerate() {
            let ways =
                [("aligned", [136, 264, 200]), ("pitched", [131, 77, 165]), ("odd", [67, 139, 45])];
            for (third, (way, shape)) in ways.into_iter().enumerate() {
                let recipe = stored(matmul(mix, shape), transposes, way == "pitched");
                let recipe = recipe
                    .bias(turn(&BIASES, first + second + third))
                    .quick(first == second && third > 0);
                cases.push((name(mix, &format!("{transposes}-{way}"), &shape), recipe));
            }
        }
    }
    for (index, dtype) in [BF16, F16].into_iter().enumerate() {
        for shape in [[136, 264, 200], [67, 139, 45], [3, 139, 520], [70, 72, 4096]] {
            let recipe =
                matmul([dtype; 2], shape).f32_out(true).bias(turn(&BIASES, shape[0] + index));
            cases.push((name([dtype; 2], "f32-out", &shape), recipe));
        }
    }
    cases
}

/// Sides of 0 and 1, and on and beside the edges of tiles. Whole numbers leave no room for a lost term.
fn edges() -> Group {
    let empty = [[0, 8, 8], [8, 0, 8], [0, 0, 0], [40, 24, 0], [1, 5, 0]];
    let thin = [[1, 1, 1], [1, 1, 999], [200, 1, 64], [200, 3, 1], [33, 200, 7], [150, 8, 8]];
    let on = [[64, 64, 64], [128, 128, 128], [128, 256, 64], [256, 128, 512]];
    let beside = [[63, 65, 63], [65, 63, 65], [127, 257, 129], [129, 255, 127], [257, 129, 321]];
    let mut cases = Group::new();
    for (index, shape) in [&empty[..], &thin, &on, &beside].concat().into_iter().enumerate() {
        for dtype in FLOATS {
            let recipe = stored(matmul([dtype; 2], shape), "nt", index % 4 != 1);
            let recipe = recipe.bias((index % 2 == 1).then_some(dtype)).whole_numbers();
            cases.push((name([dtype; 2], "edges", &shape), recipe));
        }
    }
    cases
}

/// What decoding multiplies.
fn few_rows() -> Group {
    let mut cases = Group::new();
    for rows in (1..=17).chain([32, 64]) {
        let shape = [rows, turn(&[200, 75, 136], rows), turn(&[576, 328, 1032, 203], rows)];
        for mix in [[BF16; 2], turn(&MIXES[1..], rows), turn(&MIXES[1..], rows + rows / 4 + 2)] {
            let recipe = matmul(mix, shape).bias(turn(&BIASES, rows)).quick(rows == 3);
            // In few rows of bf16, one lost term is smaller than the tolerance.
            let recipe = if rows % 2 == 1 { recipe.whole_numbers() } else { recipe };
            let name = name(mix, "few-rows", &shape);
            if cases.iter().all(|(known, _)| *known != name) {
                cases.push((name, recipe));
            }
        }
    }
    for mix in MIXES {
        let shape = [1, 203, 1100];
        cases.push((name(mix, "one-row", &shape), stored(matmul(mix, shape), "nt", true)));
    }
    for (transposes, rows) in [("nn", 1), ("nn", 5), ("tn", 8), ("tt", 16)] {
        for mix in [[BF16; 2], [F32; 2]] {
            let shape = [rows, 136, 264];
            let recipe = stored(matmul(mix, shape), transposes, false);
            cases.push((name(mix, &format!("few-rows-{transposes}"), &shape), recipe));
        }
    }
    cases
}

fn batches() -> Group {
    let pairs: [(&[usize], &[usize]); 9] = [
        (&[3], &[3]),
        (&[2, 3], &[2, 3]),
        (&[2, 1], &[1, 3]),
        (&[1, 3], &[2, 1]),
        (&[3], &[2, 3]),
        (&[2, 3], &[]),
        (&[], &[3]),
        (&[0], &[1]),
        (&[2, 0], &[]),
    ];
    let mut cases = Group::new();
    for (index, (a_batch, b_batch)) in pairs.into_iter().enumerate() {
        let shapes = [
            ([BF16; 2], [72, 40, 88]),
            (turn(&MIXES, index), turn(&[[2, 40, 88], [37, 19, 21]], index)),
        ];
        for (second, (mix, shape @ [m, n, k])) in shapes.into_iter().enumerate() {
            let (a, b) = ([a_batch, &[m, k]].concat(), [b_batch, &[k, n]].concat());
            let recipe = stored(
                batched(mix, &a, &b),
                turn(&TRANSPOSES, index * (1 - second)),
                index % 3 == 1,
            );
            let what = format!("batch-{}-and-{}", sizes(a_batch), sizes(b_batch));
            cases.push((
                name(mix, &what, &shape),
                recipe.bias(turn(&BIASES, index)).quick(index == 2),
            ));
        }
    }
    // Heads lie side by side in each token, as attention leaves them.
    let heads =
        batched([BF16; 2], &[2, 3, 72, 64], &[2, 3, 64, 40]).arranged("", Arrangement::Permuted);
    cases.push((name([BF16; 2], "batch-of-heads", &[72, 40, 64]), heads));
    cases
}

fn strides() -> Group {
    let mut cases = Group::new();
    for (index, arrangement) in Arrangement::STRIDED.into_iter().enumerate().skip(1) {
        for (second, tensor) in ["a", "b", "out", ""].into_iter().enumerate() {
            let mix = if tensor.is_empty() { turn(&MIXES, index) } else { [BF16; 2] };
            for shape @ [m, n, k] in [[72, 40, 88], [turn(&[1, 4, 9], index + second), 40, 88]] {
                let recipe =
                    batched(mix, &[2, m, k], &[2, k, n]).bias(F32).arranged(tensor, arrangement);
                let what = format!(
                    "{}-{}",
                    if tensor.is_empty() { "all" } else { tensor },
                    arrangement.name()
                );
                cases.push((name(mix, &what, &shape), recipe.quick(tensor.is_empty() && m > 9)));
            }
        }
    }
    for mix in [[BF16; 2], [F32; 2]] {
        let recipe = matmul(mix, [72, 40, 88]).bias(F32).arranged("", Arrangement::Collapsed);
        let recipe = recipe.fill("a", |_, [.., k]| (k % 5) as f32).fill("bias", |_, _| 2.0);
        let recipe =
            recipe.fill("b", |_, [.., n]| n as f32 - 9.0).with(|recipe| recipe.exact = true);
        cases.push((name(mix, "stride-0", &[72, 40, 88]), recipe));
    }
    cases
}

/// Several tiles each way, more tiles than a GPU has multiprocessors, and sums so long that they are split.
fn large() -> Group {
    let mut cases = Group::new();
    for (index, mix) in MIXES.into_iter().enumerate() {
        let shape = [300, 520, 456];
        let recipe = stored(matmul(mix, shape), turn(&TRANSPOSES, index), false);
        cases.push((name(mix, "several-tiles", &shape), recipe.bias(mix[0]).whole_numbers()));
        for (second, shape) in
            [[1, 72, 16_392], [13, 40, 8200], [70, 72, 8200]].into_iter().enumerate()
        {
            let recipe = matmul(mix, shape).bias(F32).scratch((index + second) % 2 == 0);
            let recipe = if index == second + 2 { recipe } else { recipe.whole_numbers() };
            cases.push((name(mix, "long-sum", &shape), recipe));
        }
    }
    for (dtype, shape) in [(BF16, [1544, 2824, 136]), (F32, [1540, 1540, 40])] {
        cases.push((
            name([dtype; 2], "many-tiles", &shape),
            matmul([dtype; 2], shape).whole_numbers(),
        ));
    }
    let many = batched([BF16; 2], &[300, 24, 328], &[300, 328, 16]).whole_numbers();
    cases.push((name([BF16; 2], "many-tiles-batch-300", &[24, 16, 328]), many));
    cases
}

/// A GPU takes its largest tiles only for products that are too large to check often, so here they are set.
fn tiles() -> Group {
    let sized = |rows, columns| Tiles::new().rows(rows).columns(columns);
    let settings = [
        ("128x256", [BF16; 2], "nn", sized(128, 256)),
        ("128x256", [F16; 2], "tn", sized(128, 256)),
        ("128x128", [BF16; 2], "nt", sized(128, 128)),
        ("128x128", [BF16; 2], "tt", sized(128, 128)),
        ("128x128", [F32; 2], "nn", sized(128, 128)),
        ("128x128", [F32, BF16], "nt", sized(128, 128)),
        ("16x128", [BF16; 2], "nt", sized(16, 128)),
        ("128x128x32", [F16; 2], "nt", sized(128, 128).depth(32)),
        ("64x64x128", [BF16; 2], "tn", sized(64, 64).depth(128)),
        ("128x256x64-3-stages", [BF16; 2], "nt", sized(128, 256).depth(64).stages(3)),
        ("64x128-2-stages-4-warps", [BF16; 2], "nt", sized(64, 128).stages(2).warps(4)),
        ("24x48x40", [F32; 2], "nt", sized(24, 48).depth(40)),
    ];
    let case = |(index, (what, mix, transposes, tiles)): (usize, (&str, Mix, &str, Tiles))| {
        let shape = [272, 280, 584];
        let recipe = stored(matmul(mix, shape), transposes, false).bias(mix[0]).whole_numbers();
        (
            name(mix, &format!("{transposes}-tiles-{what}"), &shape),
            recipe.tiles(tiles).f32_out(index % 3 == 1),
        )
    };
    settings.into_iter().enumerate().map(case).collect()
}

/// `Linear` with dense weights, which joins the leading axes of `x` where it can.
fn linears() -> Group {
    let shapes: [&[usize]; 5] = [&[88], &[70, 88], &[2, 3, 88], &[2, 3, 25, 88], &[2, 0, 88]];
    let mut cases = Group::new();
    for (index, x) in shapes.into_iter().enumerate() {
        for (mix, arrangement) in [([BF16; 2], Dense), (turn(&MIXES, index), Arrangement::Padded)] {
            let recipe = linear(mix, x, 56).bias(turn(&BIASES, index)).arranged("", arrangement);
            cases.push((name(mix, &format!("linear-{}-of", arrangement.name()), x), recipe));
        }
    }
    cases
}

/// Long sums of numbers that round, so that any change in the order of their parts shows.
pub(super) fn same_bits() -> Group {
    [(BF16, &[4, 136, 8192]), (BF16, &[136, 136, 2048]), (F32, &[70, 72, 2048])]
        .map(|(dtype, shape): (DType, &[usize; 3])| {
            (name([dtype; 2], "matmul", shape), matmul([dtype; 2], *shape).f32_out(true))
        })
        .into()
}
