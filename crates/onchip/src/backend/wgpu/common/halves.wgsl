// Eight f16 elements as they are stored.
fn put_quad(at: u32, quad: vec4u) {
    put_halves(at, bitcast<vec4<f16>>(quad.xy));
    put_halves(at + 1, bitcast<vec4<f16>>(quad.zw));
}
