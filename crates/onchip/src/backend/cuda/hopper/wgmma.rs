//! Wrappers for `wgmma`, whose operand lists are as long as its result is wide.

use crate::tensor::DType;

/// Declares `wgmma<TRANSPOSE_RIGHT, TRANSPOSE_LEFT>(sums, left, right, add)` for a result `width` columns wide.
/// `left` is a descriptor or four registers, and `right` a descriptor; without `add`, the sums start from 0.
pub(crate) fn wrappers(dtype: DType, width: usize) -> String {
    let count = width / 2;
    let list = |item: fn(usize) -> String| (0..count).map(item).collect::<Vec<_>>().join(", ");
    let (places, sums) = (list(|i| format!("%{i}")), list(|i| format!("\"+f\"(sums[{i}])")));
    let [right, add, transpose, a, b, c, d] = std::array::from_fn(|i| format!("%{}", count + i));
    // FP8 takes twice the depth, and cannot transpose.
    let fp8 = dtype == DType::F8E4M3;
    let (depth, dtype) = if fp8 { (32, "e4m3") } else { (16, dtype.name()) };
    let wrapper = |parameter: &str, left: &str, transpose_left: &str, inputs: &str| {
        let layouts = if fp8 { String::new() } else { format!(", {transpose_left}{transpose}") };
        format!(
            "template <bool TRANSPOSE_RIGHT, bool TRANSPOSE_LEFT = false>
INLINE void wgmma(float (&sums)[{count}], {parameter} left, u64 right, bool add) {{
    asm volatile(\"{{ .reg .pred add; setp.ne.b32 add, {add}, 0; \"
        \"wgmma.mma_async.sync.aligned.m64n{width}k{depth}.f32.{dtype}.{dtype} \"
        \"{{{places}}}, {left}, {right}, add, 1, 1{layouts}; }}\"
        : {sums} : \"l\"(right), \"r\"(int(add)), \"n\"(int(TRANSPOSE_RIGHT)), {inputs});
}}\n"
        )
    };
    let registers = "\"r\"(left[0]), \"r\"(left[1]), \"r\"(left[2]), \"r\"(left[3])";
    wrapper("u64", &a, &format!("{b}, "), "\"l\"(left), \"n\"(int(TRANSPOSE_LEFT))")
        + &wrapper("const u32*", &format!("{{{a}, {b}, {c}, {d}}}"), "", registers)
}
