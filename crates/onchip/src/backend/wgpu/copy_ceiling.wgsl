// Nothing but a copy, an octet of f32 a thread. A queue's own copies run on an engine that may be far slower.

fn run(workgroup: u32) {
    let index = cell(workgroup).xyz;
    for (var i = 0u; i < 2; i++) {
        store_quad(OUT, row_at(OUT, index) + i * THREADS + thread, load_quad(X, row_at(X, index) + i * THREADS + thread));
    }
}
