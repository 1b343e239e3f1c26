//! `onchip plan`: places buffers in on-chip memory.

use std::path::{Path, PathBuf};
use std::time::Duration;

use onchip_plan::{ErrorKind, Language, Plan, Planner};

use crate::common::{Error, Printer, Result, Verdict, file, note, size, target};

#[derive(clap::Args, Debug)]
pub struct Args {
    /// A CSV file (id,lower,upper,size), a TOML description, or - for standard input
    file: PathBuf,
    /// The memory to fit, such as 4096 or 64KiB
    #[arg(long, value_name = "N", value_parser = size::parse, conflicts_with = "target")]
    capacity: Option<usize>,
    /// The chip to fit: sm_70 to sm_121, apple3 to apple10, webgpu, or cuda[:N] for the device in hand
    #[arg(long, value_name = "T")]
    target: Option<String>,
    /// Write the plan here, in the format that the extension names
    #[arg(short, long, value_name = "OUT")]
    output: Option<PathBuf>,
    /// The format of the plan [default: csv for a CSV file, else a table, or json in a file]
    #[arg(long, ignore_case = true)]
    format: Option<Format>,
    /// Draw the plan in this file
    #[arg(long, value_name = "F")]
    svg: Option<PathBuf>,
    /// Stop searching after this long [default: 30 given a capacity, else 5]
    #[arg(long, value_name = "SECONDS", value_parser = seconds, allow_negative_numbers = true)]
    time_limit: Option<Duration>,
    /// Look for the smallest placement until the time limit, even once one fits
    #[arg(long)]
    minimize: bool,
    /// Let no two buffers share memory, to rule out a wrong lifetime
    #[arg(long)]
    no_reuse: bool,
}

#[derive(clap::ValueEnum, Clone, Copy, Debug, PartialEq, Eq)]
enum Format {
    Table,
    Csv,
    Json,
    Svg,
    Cuda,
    Wgsl,
    Metal,
    Rust,
}

impl Format {
    fn of_file(path: &Path) -> Option<Self> {
        Some(match path.extension()?.to_str()?.to_ascii_lowercase().as_str() {
            "txt" => Self::Table,
            "csv" => Self::Csv,
            "json" => Self::Json,
            "svg" => Self::Svg,
            "cu" | "cuh" | "h" | "hpp" => Self::Cuda,
            "wgsl" => Self::Wgsl,
            "metal" => Self::Metal,
            "rs" => Self::Rust,
            _ => return None,
        })
    }

    fn render(self, plan: &Plan) -> Result<String> {
        Ok(match self {
            Self::Table => plan.to_string(),
            Self::Csv => plan.to_csv().map_err(Error::input)?,
            Self::Json => plan.to_json() + "\n",
            Self::Svg => plan.to_svg(),
            Self::Cuda => plan.constants(Language::Cuda),
            Self::Wgsl => plan.constants(Language::Wgsl),
            Self::Metal => plan.constants(Language::Metal),
            Self::Rust => plan.constants(Language::Rust),
        })
    }
}

fn seconds(text: &str) -> Result<Duration, String> {
    let limit = text
        .trim()
        .trim_end_matches('s')
        .parse()
        .ok()
        .and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    limit.ok_or_else(|| "write a number of seconds, such as 30 or 0.5".into())
}

impl Args {
    fn planner(&self) -> Result<Planner> {
        let read = match self.file.to_str() {
            Some("-") => Planner::from_reader(std::io::stdin().lock()),
            _ => Planner::from_file(&self.file),
        };
        let mut planner = read.map_err(Error::input)?.minimize(self.minimize);
        if let Some(name) = &self.target {
            planner = planner.target(&target::resolve(name)?);
        }
        if let Some(bytes) = self.capacity {
            planner = planner.capacity(bytes as u64);
        }
        if self.no_reuse {
            planner = planner.reuse(false);
        }
        Ok(match self.time_limit {
            Some(limit) => planner.time_limit(limit),
            None => planner.default_time_limit(),
        })
    }

    fn format(&self, from_csv: bool) -> Format {
        let fallback = match &self.output {
            _ if from_csv => Format::Csv,
            Some(_) => Format::Json,
            None => Format::Table,
        };
        self.format.or(self.output.as_deref().and_then(Format::of_file)).unwrap_or(fallback)
    }

    /// The files to write, checked before the search so that its result is not lost.
    fn files(&self, planner: &Planner) -> Result<Vec<(&Path, Format)>> {
        let from_csv = planner.is_from_csv();
        let wanted = [(&self.output, self.format(from_csv)), (&self.svg, Format::Svg)];
        let files: Vec<_> = wanted
            .into_iter()
            .filter_map(|(path, format)| Some((path.as_deref()?, format)))
            .collect();
        for (nth, &(path, format)) in files.iter().enumerate() {
            file::check_writable(path)?;
            let is_input = file::is_same(path, &self.file);
            let loses_input = is_input && !(from_csv && format == Format::Csv);
            if loses_input || files[..nth].iter().any(|other| file::is_same(path, other.0)) {
                return Err(Error::input("it is named twice; give each output a file of its own")
                    .about(path.display()));
            }
            if is_input && planner.csv_leaves_text_out() {
                return Err(Error::input(
                    "writing over it would lose its titles, comments or unnamed columns; name another file",
                )
                .about(path.display()));
            }
        }
        Ok(files)
    }
}

pub fn run(args: &Args, printer: Printer) -> Result<Verdict> {
    let json = printer.is_json();
    if json && args.output.is_none() && args.format.is_some_and(|format| format != Format::Json) {
        return Err(Error::input(
            "--json and --format both want standard output; add -o FILE, or drop one",
        ));
    }
    let planner = args.planner()?;
    let files = args.files(&planner)?;
    let format = if json { Format::Json } else { args.format(planner.is_from_csv()) };
    // The planner writes its own JSON, in a format that has a version.
    let print = |text: String| Printer::new(false).line(text);
    let plan = match planner.solve() {
        Ok(plan) => plan,
        Err(error) if error.kind() == ErrorKind::Invalid => {
            return Err(Error::input(error).about(args.file.display()));
        }
        Err(error) => {
            if json {
                print(error.to_json())?;
            }
            return Err(Error::failed(error).about(args.file.display()));
        }
    };

    let texts = files.iter().map(|(_, format)| format.render(&plan)).collect::<Result<Vec<_>>>()?;
    let shown = if json || args.output.is_none() { format.render(&plan)? } else { plan.summary() };
    for ((path, _), text) in files.iter().zip(texts) {
        file::write_whole(path, &[text.as_bytes()])?;
    }
    print(shown)?;
    if !json && args.output.is_none() && format != Format::Table {
        note(plan.summary().trim_end());
    }
    Ok(Verdict::Success)
}
