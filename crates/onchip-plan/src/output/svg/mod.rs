//! A plan as a picture: one panel for each memory, with address against time.

mod canvas;

use super::{grouped, lifetime};
use crate::sort::SortByRank;
use crate::spans::ALWAYS;
use crate::{Half, Placement, Plan, Space, Usage};
use canvas::{Canvas, Rect, WIDTH, clipped};

const LEFT: f64 = 84.0;
/// Up to this many buffers, those too small to label are named in the margin.
const FEW: usize = 48;
/// Beyond this many buffers, outlines would hide the colours and tooltips would swell the file.
const MANY: usize = 3000;
const CHARACTER_WIDTH: f64 = 7.4;
const LINE_HEIGHT: f64 = 14.0;
const PALETTE: [&str; 11] = [
    "#8fb8e8", "#f5b97f", "#93d3b0", "#eea0a8", "#bcaae6", "#ecd67e", "#86cfdb", "#e6a9d4",
    "#b9d487", "#d4b59a", "#a9b6d6",
];

/// A round step that divides `extent` into at most about `ticks` parts.
fn tick_step(extent: u64, ticks: u64, binary: bool) -> u64 {
    let least = extent.div_ceil(ticks).max(1);
    let decade = 10u64.pow(least.ilog10());
    let decimal = [1, 2, 5, 10]
        .map(|factor| decade.saturating_mul(factor))
        .into_iter()
        .find(|&step| step >= least);
    if binary { least.next_power_of_two() } else { decimal.unwrap_or(least) }
}

/// A count of bytes in the largest unit that divides `step`.
fn in_units(bytes: u64, step: u64) -> String {
    let units = [(40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")].into_iter();
    let unit = units.into_iter().find(|&(shift, _)| bytes > 0 && step.trailing_zeros() >= shift);
    unit.map_or(grouped(bytes), |(shift, name)| format!("{} {name}", grouped(bytes >> shift)))
}

fn amount(placed: &Placement) -> String {
    match placed.space() {
        Space::Shared if placed.size().trailing_zeros() >= 10 => {
            in_units(placed.size(), placed.size())
        }
        Space::Shared => format!("{} B", grouped(placed.size())),
        Space::Tensor => format!("{} columns", placed.size()),
    }
}

struct Panel<'a> {
    plan: &'a Plan,
    area: Rect,
    times: (u64, u64),
    top_address: u64,
}

impl Panel<'_> {
    fn x(&self, time: u64) -> f64 {
        let (first, last) = self.times;
        self.area.x
            + self.area.width * (time.clamp(first, last) - first) as f64 / (last - first) as f64
    }

    fn y(&self, address: u64) -> f64 {
        self.area.y + self.area.height * (1.0 - address as f64 / self.top_address as f64)
    }

    fn right(&self) -> f64 {
        self.area.x + self.area.width
    }

    fn draw_addresses(&self, canvas: &mut Canvas, space: Space) {
        canvas.rect(self.area, "#f4f6f9", "", None);
        let step = tick_step(self.top_address, (self.area.height / 36.0) as u64, true);
        for address in (0..=self.top_address / step).map(|nth| nth * step) {
            canvas.line((LEFT - 4.0, self.y(address)), (self.right(), self.y(address)), "grid");
            let label =
                if space == Space::Shared { in_units(address, step) } else { grouped(address) };
            canvas.text((LEFT - 9.0, self.y(address) + 4.0), "end", &label);
        }
    }

    /// Returns the height that the labels take.
    fn draw_times(&self, canvas: &mut Canvas) -> f64 {
        let (base, (first, last), labels) = (self.y(0), self.times, &self.plan.labels);
        if (1..=64).contains(&labels.len()) {
            let labels: Vec<String> = labels.iter().map(|label| clipped(label, 34)).collect();
            let widest =
                labels.iter().map(|label| label.chars().count()).max().unwrap_or(0) as f64 * 6.2;
            let level = widest < self.x(1) - self.x(0);
            for (label, time) in labels.iter().zip(0..) {
                let x = self.x(time).midpoint(self.x(time + 1));
                canvas.line((x, base), (x, base + 4.0), "leader");
                if level {
                    canvas.text((x, base + 18.0), "middle", label)
                } else {
                    canvas.slanted_text((x - 2.0, base + 14.0), label)
                }
            }
            return if level { 24.0 } else { 20.0 + widest * 0.58 };
        }
        let step = tick_step(last - first, if last < 10_000_000 { 12 } else { 5 }, false);
        for time in (first.div_ceil(step)..=last / step).map(|nth| nth * step) {
            canvas.line((self.x(time), base), (self.x(time), base + 4.0), "leader");
            canvas.text((self.x(time), base + 18.0), "middle", &grouped(time));
        }
        canvas.text((self.area.x.midpoint(self.right()), base + 36.0), "middle", "step");
        40.0
    }

    /// Draws one buffer, and returns its widest box.
    fn draw_buffer(&self, canvas: &mut Canvas, placed: &Placement, colour: &str) -> Option<Rect> {
        let count = self.plan.placements.len();
        let tooltip = (count <= MANY).then(|| {
            let (name, holds, offset) =
                (placed.name(), placed.description(), grouped(placed.offset()));
            format!("{name}: {holds}; {} at {offset}; live {}", amount(placed), lifetime(placed))
        });
        let mut widest: Option<Rect> = None;
        for (part, span) in
            placed.holdings.iter().flat_map(|part| part.spans.iter().map(move |span| (part, span)))
        {
            let (x, y) = (self.x(span.start), self.y(placed.offset() + part.high));
            let height = self.y(placed.offset() + part.low) - y;
            let least = if count <= FEW { 1.5 } else { 0.05 };
            let rect = Rect {
                x,
                y: y.min(y + height - least),
                width: (self.x(span.end) - x).max(least),
                height: height.max(least),
            };
            let class = match rect.width.min(height) {
                _ if placed.buffer.host.is_some() => "guest",
                side if side < 3.0 || count > MANY => "",
                _ if count > FEW => "fine",
                _ => "box",
            };
            canvas.rect(rect, colour, class, tooltip.as_deref());
            if part.high - part.low == placed.size() && height / placed.stages() as f64 > 5.0 {
                for y in (1..placed.stages())
                    .map(|stage| self.y(placed.offset() + stage * placed.stage_stride()))
                {
                    // Notches, since a full line would run through the label.
                    let notch = (rect.width / 8.0).min(28.0);
                    canvas.line((x, y), (x + notch, y), "stage");
                    canvas.line((x + rect.width - notch, y), (x + rect.width, y), "stage");
                }
            }
            if widest.is_none_or(|widest| rect.width > widest.width) {
                widest = Some(rect);
            }
        }
        widest
    }

    fn draw_buffers(&self, canvas: &mut Canvas, space: Space, half: Option<Half>) {
        let all = self.plan.placements_in(space).zip(PALETTE.iter().cycle());
        let mut shown: Vec<_> =
            all.filter(|(p, _)| p.size() > 0 && (p.half().is_none() || p.half() == half)).collect();
        shown.sort_by_rank(|(placed, _)| placed.buffer.host.as_ref().map_or(0, |_| !placed.size()));
        let boxes: Vec<_> =
            shown.iter().map(|(placed, colour)| self.draw_buffer(canvas, placed, colour)).collect();
        let mut unnamed = Vec::new();
        for ((placed, colour), rect) in shown.iter().zip(boxes) {
            let Some(rect) = rect else { continue };
            let few = self.plan.placements.len() <= FEW;
            let is_host = few
                && shown.iter().any(|(other, _)| {
                    other.buffer.host.as_ref().is_some_and(|h| h.0 == placed.name())
                });
            if !label(canvas, placed, rect, is_host, few) && few {
                unnamed.push((rect, *placed, **colour));
            }
            // A buffer that comes back after a gap is named each time.
            for span in placed.live().iter().filter(|span| few && self.x(span.start) != rect.x) {
                let again = Rect {
                    x: self.x(span.start),
                    width: self.x(span.end) - self.x(span.start),
                    ..rect
                };
                label(canvas, placed, again, is_host, few);
            }
        }
        self.name_in_margin(canvas, unnamed);
    }

    /// Lists buffers to the right of the panel, each as near to its own height as the others leave room for.
    fn name_in_margin(&self, canvas: &mut Canvas, mut unnamed: Vec<(Rect, &Placement, &str)>) {
        let middle = |rect: &Rect| rect.y + rect.height / 2.0;
        unnamed.sort_by_rank(|(_, placed, _)| !(2 * placed.offset() + placed.size()));
        let pitch = (LINE_HEIGHT + 1.0).min(self.area.height / unnamed.len() as f64);
        let mut y = self.area.y + 4.0 - pitch;
        for (nth, (rect, placed, colour)) in unnamed.iter().enumerate() {
            y = (y + pitch)
                .max(middle(rect))
                .min(self.y(0) - pitch * (unnamed.len() - 1 - nth) as f64);
            canvas.line((self.right(), middle(rect)), (self.right() + 18.0, y), "leader");
            canvas.rect(
                Rect { x: self.right() + 21.0, y: y - 4.0, width: 8.0, height: 8.0 },
                colour,
                "",
                None,
            );
            let text = format!("{}, {}", clipped(placed.name(), 18), amount(placed));
            canvas.text((self.right() + 34.0, y + 3.5), "small", &text);
        }
    }
}

/// Writes a buffer's name in its box, with its size if there is room. False if the name does not fit.
fn label(
    canvas: &mut Canvas,
    placed: &Placement,
    rect: Rect,
    in_corner: bool,
    with_size: bool,
) -> bool {
    let room = ((rect.width - 4.0) / CHARACTER_WIDTH) as usize;
    if rect.height < LINE_HEIGHT - 1.0 || room < placed.name().chars().count().min(10) {
        return false;
    }
    let name = clipped(placed.name(), room.min(60));
    let (x, y) = (rect.x + rect.width / 2.0, rect.y + rect.height / 2.0 + 4.0);
    let stages =
        if placed.stages() > 1 { format!(" in {} stages", placed.stages()) } else { String::new() };
    let size = amount(placed) + &stages;
    let mut details = vec![format!("{size}, {}", placed.description()), size, amount(placed)];
    details.retain(|text| {
        with_size
            && !text.ends_with("bytes")
            && text.chars().count() as f64 * 5.8 < rect.width - 6.0
    });
    match details.first().filter(|_| rect.height > 2.3 * LINE_HEIGHT) {
        _ if in_corner => canvas.text((rect.x + 5.0, rect.y + LINE_HEIGHT - 1.0), "name", &name),
        Some(detail) => {
            canvas.text((x, y - 6.5), "name middle", &name);
            canvas.text((x, y + 7.0), "small middle", detail);
        }
        None => canvas.text((x, y), if with_size { "name middle" } else { "small middle" }, &name),
    }
    true
}

impl Plan {
    /// Draws address against time, as a standalone SVG file.
    pub fn to_svg(&self) -> String {
        let mut canvas = Canvas::default();
        let bottom = self
            .usages()
            .fold(0.0, |top, (space, usage)| self.draw_space(&mut canvas, top, space, usage));
        canvas.finish(bottom + 16.0)
    }

    /// Draws one memory from `top` down, and returns where it ends.
    fn draw_space(&self, canvas: &mut Canvas, top: f64, space: Space, usage: Usage) -> f64 {
        let title = if space == Space::Shared { "Shared memory" } else { "Tensor memory" };
        let on =
            self.target_name().map(|name| format!(" on {}", clipped(name, 60))).unwrap_or_default();
        canvas.text((LEFT, top + 34.0), "title", &format!("{title}{on}"));
        let count = self.placements_in(space).count();
        let plural = if count == 1 { "" } else { "s" };
        canvas.text(
            (LEFT, top + 54.0),
            "note",
            &format!("{} buffer{plural} in {}", grouped(count as u64), self.headline(space, usage)),
        );

        // A capacity far above the plan would flatten it.
        let limit = usage.capacity.filter(|&capacity| capacity <= usage.used + usage.used / 2);
        let starts =
            self.placements.iter().flat_map(|placed| &placed.holdings).flat_map(|part| &part.spans);
        let first = starts
            .filter(|span| **span != ALWAYS)
            .map(|span| span.start)
            .min()
            .filter(|_| self.labels.is_empty());
        let halved = self.placements_in(space).any(|placed| placed.half().is_some());
        let halves = if halved { &[Some(Half::Upper), Some(Half::Lower)][..] } else { &[None] };
        let (width, height) = if self.placements.len() <= FEW {
            (WIDTH - LEFT - 200.0, 380.0)
        } else {
            (WIDTH - LEFT - 36.0, 600.0)
        };
        let mut panel = Panel {
            plan: self,
            area: Rect {
                x: LEFT,
                y: top + 76.0,
                width,
                height: if halved { 0.6 * height } else { height },
            },
            times: (first.unwrap_or(0), self.horizon()),
            top_address: limit.unwrap_or(usage.used).max(1),
        };
        for (nth, &half) in halves.iter().enumerate() {
            if let Some(half) = half {
                panel.area.y += if nth == 0 { 14.0 } else { panel.area.height + 32.0 };
                let lanes = format!("lanes {} to {} of each 32", half.lane(), half.lane() + 15);
                canvas.text((LEFT, panel.area.y - 7.0), "small", &lanes);
            }
            panel.draw_addresses(canvas, space);
            panel.draw_buffers(canvas, space, half);
            if let Some(limit) = limit {
                canvas.line((LEFT, panel.y(limit)), (panel.right(), panel.y(limit)), "limit");
                canvas.text((panel.right(), panel.y(limit) - 6.0), "alarm end", "capacity");
            }
        }
        panel.y(0) + panel.draw_times(canvas)
    }
}
