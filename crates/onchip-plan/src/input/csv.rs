//! Buffers from a table, as people and spreadsheets save it.

use std::collections::HashMap;
use std::ops::Range;

use csv::StringRecord;

use super::number;
use crate::limits::MAX_BUFFERS;
use crate::output::starts_formula;
use crate::plan::Notes;
use crate::{Buffer, Error, Planner, Result, Target};

const DELIMITERS: [u8; 4] = *b",;\t|";
/// The header must be among this many rows.
const MAX_TITLE_ROWS: usize = 50;
const MAX_COLUMNS: usize = 64;

#[derive(Clone, Copy, PartialEq)]
enum Column {
    Id,
    Lower,
    Upper,
    Size,
    Alignment,
    Offset,
    Gaps,
}

const NAMES: [(Column, &str); 7] = [
    (Column::Id, "id"),
    (Column::Lower, "lower"),
    (Column::Upper, "upper"),
    (Column::Size, "size"),
    (Column::Alignment, "alignment"),
    (Column::Offset, "offset"),
    (Column::Gaps, "gaps"),
];
const REQUIRED: usize = 4;

/// The rows that are not blank, each with its line.
fn rows(text: &str, delimiter: u8) -> impl Iterator<Item = (u64, StringRecord)> {
    let reader = csv::ReaderBuilder::new()
        .delimiter(delimiter)
        .has_headers(false)
        .flexible(true)
        .from_reader(text.as_bytes());
    // With any number of fields allowed and text that is already UTF-8, reading cannot fail.
    reader.into_records().map_while(std::result::Result::ok).filter_map(move |mut row| {
        let position = row.position()?;
        // The reader counts the empty lines before a row as part of it.
        let skipped =
            text.bytes().skip(position.byte() as usize).take_while(|&byte| byte == b'\n').count();
        let line = position.line() + skipped as u64;
        row.trim();
        row.iter().any(|cell| !cell.is_empty()).then_some((line, row))
    })
}

/// A cell without the quotes that a space before them kept the reader from removing.
fn unquoted(cell: &str) -> &str {
    cell.strip_prefix('"')
        .and_then(|rest| rest.strip_suffix('"'))
        .filter(|inner| !inner.contains('"'))
        .unwrap_or(cell)
        .trim()
}

/// A cell without the apostrophe that kept a spreadsheet from taking it for a formula.
fn as_written(cell: &str) -> &str {
    cell.strip_prefix('\'').filter(|_| starts_formula(cell)).unwrap_or(cell)
}

struct Header {
    line: u64,
    delimiter: u8,
    cells: StringRecord,
    columns: Vec<Option<Column>>,
}

impl Header {
    fn new(line: u64, delimiter: u8, cells: StringRecord) -> Self {
        let column = |cell: &str| {
            let name =
                unquoted(cell.trim_start_matches(['#', '\u{feff}', ' '])).to_ascii_lowercase();
            let name = name.strip_suffix("(bytes)").map_or(&*name, str::trim_end);
            // As TOML spells it.
            let name = if name == "align" { "alignment" } else { name };
            NAMES.into_iter().find(|known| known.1 == name).map(|known| known.0)
        };
        Self { line, delimiter, columns: cells.iter().map(column).collect(), cells }
    }

    fn missing(&self) -> Vec<&'static str> {
        NAMES[..REQUIRED]
            .iter()
            .filter(|known| !self.columns.contains(&Some(known.0)))
            .map(|known| known.1)
            .collect()
    }

    /// The first row that names the most columns, under any delimiter.
    fn find(text: &str) -> Result<Self> {
        let opening = &text[..text.floor_char_boundary(1 << 20)];
        let candidates = DELIMITERS.into_iter().flat_map(|delimiter| {
            rows(opening, delimiter)
                .take(MAX_TITLE_ROWS)
                .map(move |(line, cells)| Self::new(line, delimiter, cells))
        });
        let Some(header) = candidates.min_by_key(|header| (header.missing().len(), header.line))
        else {
            return Err(Error::invalid(
                "the file is empty: it needs the header id,lower,upper,size",
            ));
        };
        let repeated = NAMES
            .into_iter()
            .find(|known| header.columns.iter().filter(|&&c| c == Some(known.0)).count() > 1);
        // Ignoring it would give a misaligned plan.
        let misspelt = header.cells.iter().map(unquoted).find(|cell| {
            cell.to_ascii_lowercase().contains("align")
                && !header.columns.contains(&Some(Column::Alignment))
        });
        let fault = match (header.missing(), repeated, misspelt) {
            (missing, ..) if missing.len() == REQUIRED => {
                "there is no header: add the line id,lower,upper,size".into()
            }
            (missing, ..) if !missing.is_empty() => format!(
                "the header lacks {}: it needs id, lower, upper and size",
                missing.join(" and ")
            ),
            (_, Some((_, name)), _) => {
                format!("the header has two columns named {name}: remove one")
            }
            (.., Some(name)) => format!(
                "the column {name:?} would be ignored: name it alignment, or something unlike that"
            ),
            _ if header.cells.iter().skip(MAX_COLUMNS).any(|cell| !cell.is_empty()) => {
                format!("there are more than the limit of {MAX_COLUMNS} columns")
            }
            _ => return Ok(header),
        };
        Err(Error::invalid(format!("line {}: {fault}", header.line)))
    }

    fn cell<'a>(&self, row: &'a StringRecord, column: Column) -> Option<&'a str> {
        let at = self.columns.iter().position(|&other| other == Some(column))?;
        row.get(at).map(unquoted).filter(|cell| !cell.is_empty())
    }

    /// The positions of the named columns that mean nothing to the planner.
    fn others(&self) -> Vec<usize> {
        (0..self.cells.len())
            .filter(|&at| self.columns[at].is_none() && !self.cells[at].is_empty())
            .collect()
    }

    /// Whether a row has text under no name.
    fn has_strays(&self, row: &StringRecord) -> bool {
        self.cells.iter().zip(row).any(|(name, cell)| name.is_empty() && !cell.is_empty())
    }

    fn buffer(&self, row: &StringRecord) -> Result<Buffer> {
        if row.iter().skip(self.cells.len()).any(|cell| !cell.is_empty()) {
            let (found, wanted) = (row.len(), self.cells.len());
            return Err(Error::invalid(format!(
                "it has {found} cells and the header {wanted}: quote a cell that holds the separator"
            )));
        }
        let name = |column: Column| NAMES[column as usize].1;
        let absent = |column: Column| {
            Error::invalid(format!("{} is empty: fill it in, or delete the row", name(column)))
        };
        let optional = |column: Column| {
            let read = if matches!(column, Column::Lower | Column::Upper) {
                number::whole
            } else {
                number::size
            };
            let value = self.cell(row, column).map(|cell| read(cell, self.delimiter == b','));
            value.transpose().map_err(|error| error.within(name(column)))
        };
        let required = |column: Column| optional(column)?.ok_or_else(|| absent(column));

        let id = as_written(self.cell(row, Column::Id).ok_or_else(|| absent(Column::Id))?);
        let live = required(Column::Lower)?..required(Column::Upper)?;
        let mut buffer = Buffer::bytes(id, required(Column::Size)?)
            .live(live)
            .align(optional(Column::Alignment)?.unwrap_or(1));
        buffer.fixed = optional(Column::Offset)?;
        for text in self.cell(row, Column::Gaps).into_iter().flat_map(str::split_whitespace) {
            let (steps, kept) = gap(text).ok_or_else(|| {
                Error::invalid(format!(
                    "cannot read the gap {text:?}: write 4-6, or 4-6@0:16 to keep bytes 0 to 16"
                ))
            })?;
            buffer = buffer.partial_gap(steps, kept);
        }
        buffer.measure(1).map_err(|error| error.in_buffer(id))?;
        Ok(buffer)
    }
}

fn gap(text: &str) -> Option<(Range<u64>, Range<u64>)> {
    let range = |(start, end): (&str, &str)| Some(start.parse().ok()?..end.parse().ok()?);
    let (steps, kept) = text.split_once('@').unwrap_or((text, "0:0"));
    Some((range(steps.split_once(['-', '–'])?)?, range(kept.split_once(':')?)?))
}

/// Whether a row is a spreadsheet's sum of those above it.
fn is_total(row: &Buffer, above: &[Buffer]) -> bool {
    let size = |buffer: &Buffer| buffer.measure(1).map_or(0, |extent| extent.size);
    let labels = ["total", "totals", "grand total", "sum"];
    labels.iter().any(|label| row.name.trim_end_matches(':').eq_ignore_ascii_case(label))
        && above.len() > 1
        && size(row) == above.iter().map(size).sum::<u64>()
        && row.live.as_ref().is_some_and(|live| {
            above
                .iter()
                .filter_map(|other| other.live.as_ref())
                .try_fold(0u64, |sum, other| sum.checked_add(other.end))
                == Some(live.end)
        })
}

pub(super) fn parse(text: &str) -> Result<Planner> {
    let header = Header::find(text)?;
    let others = header.others();
    let notes_of = |row: &StringRecord| {
        others.iter().map(|&at| as_written(row.get(at).unwrap_or_default()).to_owned()).collect()
    };
    let mut notes = Notes { is_csv: true, columns: notes_of(&header.cells), ..Notes::default() };
    let (mut buffers, mut lines) = (Vec::new(), HashMap::new());
    for (line, row) in rows(text, header.delimiter) {
        let is_comment = row[0].starts_with('#') && header.cell(&row, Column::Size).is_none();
        let is_title = line < header.line;
        notes.leaves_text_out |=
            is_title || (line > header.line && is_comment) || header.has_strays(&row);
        // Files that were joined repeat their header.
        if is_title || is_comment || row == header.cells {
            continue;
        }
        let at_line = |error: Error| error.within(format_args!("line {line}"));
        if buffers.len() == MAX_BUFFERS {
            return Err(at_line(Error::invalid(format!(
                "there are more than the limit of {MAX_BUFFERS} buffers: split the problem"
            ))));
        }
        let buffer = header.buffer(&row).map_err(at_line)?;
        if let Some(first) = lines.insert(buffer.name.clone(), line) {
            return Err(at_line(Error::invalid(format!(
                "the id {:?} is already on line {first}: rename one",
                buffer.name
            ))));
        }
        if is_total(&buffer, &buffers) {
            return Err(at_line(Error::invalid(
                "this row adds up the others: delete it, or rename the buffer",
            )));
        }
        buffers.push(buffer);
        notes.rows.extend((!others.is_empty()).then(|| notes_of(&row)));
    }
    let mut planner = Planner::new(&Target::unbounded()).buffers(buffers);
    planner.notes = notes;
    Ok(planner)
}
