// From products to the gradients of scores.

// Of four queries, as `statistics.wgsl` wrote them.
struct Statistics {
    lse: vec4f,
    delta: vec4f,
}

fn statistics_at(sequence: Sequence, head: u32, query: u32) -> vec2f {
    let at = position(STATISTICS, vec4u(sequence.index, sequence.first_query + query, head, 0));
    return bitcast<vec2f>(vec2u(load_word(STATISTICS, at), load_word(STATISTICS, at + 1)));
}

fn statistics_of(sequence: Sequence, pairs: Pairs) -> Statistics {
    var found: mat4x2f;
    for (var i = 0; i < 4; i++) { found[i] = statistics_at(sequence, pairs.heads[i], pairs.queries[i]); }
    let rows = transpose(found);
    return Statistics(rows[0], rows[1]);
}

struct Gradients {
    // After dropout.
    weights: vec4f,
    // With respect to the scores, and to what was capped.
    scores: vec4f,
    uncapped: vec4f,
}

// `products` are q.k, and `returns` are d_out.v.
fn gradients_of(products: vec4f, returns: vec4f, sequence: Sequence, pairs: Pairs, statistics: Statistics) -> Gradients {
    let scores = scores_of(products, sequence, pairs);
    let hidden = is_hidden(scores.values) | is_hidden(statistics.lse);
    let weights = decay(scores.values - statistics.lse);
    let kept = dropout(sequence.index, pairs);
    let gradients = weights * (kept * returns - statistics.delta);
    return Gradients(select(weights * kept, vec4f(), hidden), select(gradients, vec4f(), hidden),
                     select(gradients * scores.slopes, vec4f(), hidden));
}
