//! A plan, or a failure to make one, as JSON.

use serde::Serialize;

use crate::spans::ALWAYS;
use crate::{Error, ErrorKind, Placement, Plan, Space, Usage};

const VERSION: u32 = 1;

#[derive(Serialize)]
struct PlanJson<'a> {
    version: u32,
    status: &'static str,
    target: Option<&'a str>,
    optimal: bool,
    shared_bytes: u64,
    shared_alignment: u64,
    tensor_columns: u64,
    shared: UsageJson,
    tensor: Option<UsageJson>,
    occupancy: Option<OccupancyJson>,
    steps: &'a [String],
    buffers: Vec<BufferJson<'a>>,
}

#[derive(Serialize)]
struct UsageJson {
    used: u64,
    lower_bound: u64,
    peak_load: u64,
    capacity: Option<u64>,
    optimal: bool,
}

#[derive(Serialize)]
struct OccupancyJson {
    threads: Option<u32>,
    blocks: u32,
    limited_by: String,
}

#[derive(Serialize)]
struct BufferJson<'a> {
    name: &'a str,
    space: &'static str,
    offset: u64,
    size: u64,
    alignment: u64,
    stages: u64,
    stage_stride: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    lane: Option<u64>,
    live: Vec<(u64, Option<u64>)>,
    holds: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    overlay: Option<&'a str>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    fields: Vec<FieldJson>,
}

#[derive(Serialize)]
struct FieldJson {
    name: String,
    offset: u64,
}

impl From<Usage> for UsageJson {
    fn from(usage: Usage) -> Self {
        let Usage { used, lower_bound, peak_load, capacity } = usage;
        Self { used, lower_bound, peak_load, capacity, optimal: usage.is_optimal() }
    }
}

impl<'a> From<&'a Placement> for BufferJson<'a> {
    fn from(placed: &'a Placement) -> Self {
        let in_tensor_memory = placed.space() == Space::Tensor;
        Self {
            name: placed.name(),
            space: if in_tensor_memory { "tensor" } else { "shared" },
            offset: placed.offset(),
            size: placed.size(),
            alignment: placed.alignment(),
            stages: placed.stages(),
            stage_stride: placed.stage_stride(),
            lane: in_tensor_memory.then(|| placed.address() >> 16),
            live: placed
                .live()
                .iter()
                .map(|span| (span.start, Some(span.end).filter(|&end| end != ALWAYS.end)))
                .collect(),
            holds: placed.description(),
            overlay: placed.buffer.host.as_ref().map(|(host, _)| host.as_str()),
            fields: placed
                .fields()
                .into_iter()
                .map(|(name, at)| FieldJson { name, offset: placed.offset() + at })
                .collect(),
        }
    }
}

impl Plan {
    /// One JSON object, of format version 1.
    pub fn to_json(&self) -> String {
        let occupancy = self.reported_occupancy().map(|occupancy| OccupancyJson {
            threads: self.launch.map(|(threads, _)| threads),
            blocks: occupancy.blocks(),
            limited_by: occupancy.limiter().to_string(),
        });
        let plan = PlanJson {
            version: VERSION,
            status: "placed",
            target: self.target_name(),
            optimal: self.is_optimal(),
            shared_bytes: self.shared_bytes(),
            shared_alignment: self.shared_alignment(),
            tensor_columns: self.tensor_columns(),
            shared: self.shared.into(),
            tensor: self.tensor.map(Into::into),
            occupancy,
            steps: &self.labels,
            buffers: self.placements.iter().map(Into::into).collect(),
        };
        serde_json::to_string_pretty(&plan).expect("strings and integers always serialise")
    }
}

impl Error {
    /// One JSON object, with the same `version` and `status` keys as a plan's.
    pub fn to_json(&self) -> String {
        let status = match self.kind() {
            ErrorKind::CannotFit => "cannot-fit",
            ErrorKind::NotFound => "not-found",
            ErrorKind::Invalid | ErrorKind::Io(_) => "invalid",
            ErrorKind::Unsound => "unsound",
        };
        let shortage = self.shortage.as_deref();
        let peak: Vec<_> = self
            .peak()
            .iter()
            .map(|(name, size)| serde_json::json!({ "name": name, "size": size }))
            .collect();
        let object = serde_json::json!({
            "version": VERSION,
            "status": status,
            "message": self.to_string(),
            "shortfall": self.shortfall(),
            "capacity": shortage.map(|shortage| shortage.capacity),
            "lower_bound": shortage.map(|shortage| shortage.lower_bound),
            "best": shortage.map(|shortage| shortage.best),
            "peak": peak,
        });
        format!("{object:#}")
    }
}
