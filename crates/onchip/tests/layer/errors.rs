//! Bad input gets an error that names its cause.

use onchip::DType::{BF16, F16, F32, I32, I64, U8};
use onchip::ErrorKind::{InvalidInput, Unsupported, WrongType};
use onchip::{
    Elementwise, LayerNorm, Linear, MatMul, QuantizedMatrix, QuantizedWeights, RmsNorm, Rope,
    Rotate, Softmax, Tiles, View, WeightFormat, f16,
};

use crate::common::{cpu, fails, zeros, zeros_mut};

fn floats(shape: &[usize]) -> View<'static> {
    zeros(F32, shape)
}

/// Any shape, over one element.
fn repeated(shape: &[usize]) -> View<'static> {
    floats(&[1]).as_strided(0, shape, &vec![0; shape.len()]).unwrap()
}

#[test]
fn matrix_products() {
    let (device, a, b) = (cpu(), floats(&[2, 3]), floats(&[3, 4]));
    let run = |a, b| MatMul::new(a, b).run(&device);
    fails(run(a, a), InvalidInput, "permute it");
    fails(run(floats(&[3]), b), InvalidInput, "must be [M, K]");
    fails(run(a, floats(&[1, 1, 1, 3, 4])), InvalidInput, "at most two batch axes");
    fails(run(floats(&[2, 2, 3]), floats(&[3, 3, 4])), InvalidInput, "do not broadcast");
    fails(run(zeros(F16, &[2, 3]), b), WrongType, "convert a to f32");
    fails(run(a, zeros(I32, &[3, 4])), WrongType, "b is i32");
    fails(run(repeated(&[1 << 30, 3]), b), InvalidInput, "split the call");

    let product = || MatMul::new(a, b);
    fails(product().bias(floats(&[3])).run(&device), InvalidInput, "bias has shape [3]");
    fails(product().out_dtype(BF16).run(&device), WrongType, "out_dtype is bf16");
    fails(product().run_into(&device, zeros_mut(F32, &[4, 2])), InvalidInput, "must be [2, 4]");
    fails(product().run_into(&device, zeros_mut(F16, &[2, 4])), WrongType, "out is f16");
    let halves = MatMul::new(zeros(F16, &[2, 3]), zeros(F16, &[3, 4])).out_dtype(F32);
    fails(halves.run_into(&device, zeros_mut(F16, &[2, 4])), WrongType, "as out_dtype says");
    fails(product().scratch(zeros_mut(U8, &[8])).run(&device), InvalidInput, "scratch has 8 bytes");
    fails(product().tiles(Tiles::new().rows(0)).run(&device), InvalidInput, "rows = 0");
    fails(product().tiles(Tiles::new().stages(2)).run(&device), Unsupported, "no stages or warps");
}

#[test]
fn linear_layers() {
    let (device, x, w) = (cpu(), floats(&[2, 32]), floats(&[5, 32]));
    fails(Linear::new(x, floats(&[32, 5])).run(&device), InvalidInput, "with 32 inputs");
    fails(Linear::new(x, floats(&[32])).run(&device), InvalidInput, "[outputs, inputs]");
    fails(Linear::new(floats(&[]), w).run(&device), InvalidInput, "x has no axes");
    fails(Linear::new(repeated(&[1 << 15, 1 << 15, 32]), w).run(&device), InvalidInput, "split");
    fails(Linear::new(x, w).int8_activations(true).run(&device), InvalidInput, "quantised weights");

    let matrix = QuantizedMatrix::quantize(w, WeightFormat::int4()).unwrap();
    let w = QuantizedWeights::new(&device, &matrix).unwrap();
    fails(Linear::new(floats(&[2, 31]), &w).run(&device), InvalidInput, "with 31 inputs");
    let tiled = |tiles| Linear::new(x, &w).tiles(tiles);
    fails(tiled(Tiles::new().columns(8)).run(&device), Unsupported, "16 columns by 32 deep");
    fails(tiled(Tiles::new().depth(32)).int8_activations(true).run(&device), Unsupported, "depth");
}

#[test]
fn quantised_matrices() {
    let (int4, int8) = (WeightFormat::int4(), WeightFormat::int8());
    let quantize = QuantizedMatrix::quantize;
    fails(quantize(floats(&[2, 64]), int4.group(48)), InvalidInput, "groups of 48");
    fails(quantize(floats(&[64]), int4), InvalidInput, "[outputs, inputs]");
    fails(quantize(zeros(I32, &[2, 64]), int4), WrongType, "w is i32");
    fails(quantize(repeated(&[1, 1 << 30]), int4), InvalidInput, "too large");
    fails(
        QuantizedMatrix::quantize_with_threads(floats(&[1, 1]), int4, 0),
        InvalidInput,
        "threads",
    );
    for bad in [f32::NAN, f32::NEG_INFINITY] {
        let weights = [0.0, 1.0, 2.0, bad];
        fails(
            QuantizedMatrix::quantize(View::new(&weights, &[2, 2]).unwrap(), int8),
            InvalidInput,
            "row 1",
        );
    }
    for text in ["", "int5", "int4-g", "int4-zp-g64", "int8-g16"] {
        fails(text.parse::<WeightFormat>(), InvalidInput, "64");
    }

    let parts = |format, codes: &[i8], scale, zero_points| {
        QuantizedMatrix::from_parts(format, [1, 2], codes.to_vec(), vec![scale], zero_points)
    };
    let (one, leaning) = (f16::ONE, int4.zero_point(true));
    fails(parts(int4, &[0], one, None), InvalidInput, "codes has 1 elements");
    fails(parts(int4, &[0, 8], one, None), InvalidInput, "codes[1] is 8");
    fails(parts(int4, &[0, 0], f16::NAN, None), InvalidInput, "row 0, group 0 is NaN");
    fails(parts(int4, &[0, 0], one, Some(vec![0])), InvalidInput, "if and only if");
    fails(parts(leaning, &[0, 0], one, None), InvalidInput, "if and only if");
    fails(parts(leaning, &[0, 0], one, Some(vec![-9])), InvalidInput, "zero_points[0] is -9");
    fails(
        parts(int8, &[0, 0], one, None).unwrap().with_multiplier(3.0),
        InvalidInput,
        "power of two",
    );

    fails(QuantizedMatrix::from_q8_0(&[0; 33], 1, 32), InvalidInput, "take 34 bytes");
    fails(QuantizedMatrix::from_q4_0(&[0; 18], 32, 1), InvalidInput, "k is 1");
    fails(QuantizedMatrix::from_q4_0(&[0xff; 18], 1, 32), InvalidInput, "must be finite");
    fails(QuantizedMatrix::from_q4_0(&[], usize::MAX, 32), InvalidInput, "too large");
}

#[test]
fn norms_and_softmax() {
    let (device, x, weight) = (cpu(), floats(&[2, 3]), floats(&[3]));
    let (norm, out) = (RmsNorm::new(x, weight), || zeros_mut(F32, &[2, 3]));
    fails(RmsNorm::new(x, floats(&[2])).run(&device), InvalidInput, "weight has shape [2]");
    fails(LayerNorm::new(x, weight).bias(zeros(I32, &[3])).run(&device), WrongType, "bias is i32");
    for eps in [-1.0, f32::NAN, f32::INFINITY] {
        fails(norm.eps(eps).run(&device), InvalidInput, "eps is");
    }
    fails(norm.residual(weight).run(&device), InvalidInput, "residual has shape [3]");
    fails(norm.residual(zeros(F16, &[2, 3])).run(&device), WrongType, "residual is f16");
    fails(norm.run_into_with_sum(&device, out(), out()), InvalidInput, "no residual");
    fails(norm.residual(x).run_updating(&device, out(), out()), InvalidInput, "leave the other");

    fails(Softmax::new(floats(&[])).run(&device), InvalidInput, "x has no axes");
    fails(Softmax::new(repeated(&[1 << 30])).run(&device), InvalidInput, "the longest row");
    fails(Softmax::new(weight).run_into(&device, out()), InvalidInput, "must be [3] like x");
}

#[test]
fn rotations() {
    let (device, rope, x) = (cpu(), Rope::new(4, 1e4).unwrap(), floats(&[2, 3, 1, 4]));
    let rotate = Rotate::new(&rope, zeros(I64, &[3]));
    fails(
        rotate.run(&device, floats(&[3, 1, 4])),
        InvalidInput,
        "[batch, tokens, heads, head size]",
    );
    fails(rotate.run(&device, floats(&[2, 3, 1, 2])), InvalidInput, "RoPE turns 4 elements");
    fails(Rotate::new(&rope, floats(&[3])).run(&device, x), WrongType, "i32 or i64");
    fails(Rotate::new(&rope, zeros(I32, &[3, 2])).run(&device, x), InvalidInput, "must be [2, 3]");
    let q = || zeros_mut(F32, &[2, 3, 4, 4]);
    fails(
        rotate.run_in_place(&device, q(), zeros_mut(F32, &[2, 4, 1, 4])),
        InvalidInput,
        "match q",
    );
    fails(rotate.run_in_place(&device, q(), zeros_mut(F16, &[2, 3, 1, 4])), WrongType, "like q");
}

#[test]
fn elementwise_operations_and_reshaping() {
    let (device, x) = (cpu(), floats(&[2, 3]));
    fails(Elementwise::add(x, floats(&[2])).run(&device), InvalidInput, "do not broadcast");
    fails(Elementwise::mul(x, zeros(BF16, &[3])).run(&device), WrongType, "b is bf16");
    fails(Elementwise::swiglu(x, floats(&[3])).run(&device), InvalidInput, "like gate");
    fails(Elementwise::silu(zeros(U8, &[3])).run(&device), WrongType, "x is u8");
    fails(
        Elementwise::silu(x).run_into(&device, zeros_mut(F32, &[6])),
        InvalidInput,
        "must be [2, 3]",
    );
    fails(x.reshape(&[5]), InvalidInput, "6 elements");
    fails(x.permute(&[1, 0]).unwrap().reshape(&[6]), InvalidInput, "copy it");
}
