// Makes a tile's queries over a cache plain f32: turned by RoPE, multiplied by their own and the keys' factors, and rotated
// as the keys' blocks are, which leaves their products unchanged.

fn run(workgroup: u32) {
    let element = element_of(workgroup);
    let sequence = sequence_of(segment_of_token(element.index.x, element.index.y), false);
    let place = i32(element.index.y - sequence.first_query) + diagonal(sequence);
    let factor = factor_of(Q_FACTOR, sequence.index, element.index.z) * factor_of(K_FACTOR, sequence.index, element.index.z);
    let value = rotate_block(vec4f(load_turned(element, place) * factor)).x;
    if element.live { store_word(OUT, position(OUT, vec4u(element.index, element.column)), bits_of(value)); }
}
