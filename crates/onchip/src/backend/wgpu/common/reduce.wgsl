// Sums and maxima over runs of neighbouring threads: by shuffles as far as a subgroup reaches, and through
// workgroup memory beyond. The whole workgroup must call these together. Widths are powers of two.

fn combine(a: vec4f, b: vec4f, maximum: bool) -> vec4f { return select(a + b, max(a, b), maximum); }

// Every thread of a run gets the same bits.
fn reduce(own: vec4f, width: u32, maximum: bool) -> vec4f {
    var value = own;
    for (var level = 0u; level < 7; level++) {
        if (1u << level) < min(width, lanes) { value = combine(value, shuffle(value, 1u << level), maximum); }
    }
    for (var span = lanes; span < width; span *= 8) {
        workgroupBarrier();
        put(EXCHANGE_AT + thread, value);
        workgroupBarrier();
        let run = min(8 * span, width);
        let first = EXCHANGE_AT + (thread & ~(run - 1));
        value = fetch(first);
        for (var other = span; other < run; other += span) { value = combine(value, fetch(first + other), maximum); }
    }
    return value;
}

fn sum_over(value: vec4f, width: u32) -> vec4f { return reduce(value, width, false); }
fn max_over(value: vec4f, width: u32) -> vec4f { return reduce(value, width, true); }

// The value of thread `thread ^ distance`.
fn swap(value: vec4f, distance: u32) -> vec4f {
    if distance < lanes { return shuffle(value, distance); }
    workgroupBarrier();
    put(EXCHANGE_AT + thread, value);
    workgroupBarrier();
    return fetch(EXCHANGE_AT + (thread ^ distance));
}
