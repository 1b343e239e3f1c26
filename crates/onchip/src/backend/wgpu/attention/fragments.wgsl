// A thread's share of a tile, whichever way the products are made.

const COLUMNS: u32 = 32;

// The operands: two that rows and columns are multiplied along, and the one whose rows are weighed and summed.
const FIRST: u32 = 0;
const SECOND: u32 = 1;
const WEIGHED: u32 = 2;

// A row of the other side: where it starts, in quads, and whether it is there to be read.
struct Line {
    row: u32,
    exists: bool,
}

fn lane() -> u32 { return thread % 8; }
fn first_own_row() -> u32 { return thread / 8 * 4; }
fn own_rows() -> vec4u { return first_own_row() + vec4u(0, 1, 2, 3); }
