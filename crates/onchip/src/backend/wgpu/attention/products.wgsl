// A tile's two kinds of product, by multiply-adds in f32. `matrix_products.wgsl` has the same functions.
//
// A tile has ROWS rows of its own and steps through the other side's COLUMNS at a time. A thread holds four
// neighbouring rows: of scores, the columns `lane + 8 j`; of sums, octet `lane` of each chunk of 64.
// The kernel supplies `own_octet`, `other_octet` and `depth_of`, for the operands FIRST, SECOND and WEIGHED, and
// for matrices `other_slot` and `other_line`.

// Operands pass through workgroup memory 32 elements at a time, so their length is not compiled in.
const PITCH: u32 = 9;

fn hold(operand: u32) {}

// Tells of the operand that is needed next, from `ahead` columns past this step's.
fn request(operand: u32, ahead: u32) {}

fn put_octet(at: u32, octet: Octet) {
    put(at, octet[0]);
    put(at + 1, octet[1]);
}

// Column `j` of the result has the thread's four rows. What lies outside the tile may hold anything.
fn multiply(operand: u32, next: u32, rows: u32, columns: u32) -> mat4x4f {
    var products = mat4x4f();
    let octets = divide_up(depth_of(operand), 8);
    for (var first = 0u; first < octets; first += 4) {
        workgroupBarrier();
        let nth = thread % 4;
        for (var row = thread / 4; row < rows; row += THREADS / 4) {
            put_octet(OWN_TILE_AT + row * PITCH + 2 * nth, own_octet(operand, row, first + nth));
        }
        for (var column = thread / 4; column < columns; column += THREADS / 4) {
            put_octet(OTHER_TILE_AT + column * PITCH + 2 * nth, other_octet(operand, column, first + nth));
        }
        workgroupBarrier();
        let own = OWN_TILE_AT + first_own_row() * PITCH;
        let other = OTHER_TILE_AT + lane() * PITCH;
        let quads = select(0, 2 * min(octets - first, 4), first_own_row() < rows);
        for (var quad = 0u; quad < quads; quad++) {
            let at = own + quad;
            let left = transpose(mat4x4f(fetch(at), fetch(at + PITCH), fetch(at + 2 * PITCH), fetch(at + 3 * PITCH)));
            for (var j = 0u; j < 4; j++) { products[j] += left * fetch(other + 8 * PITCH * j + quad); }
        }
    }
    return products;
}
