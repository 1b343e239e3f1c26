use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use onchip::{Buffer, DType, Device};
use onchip_check::{Random, available};
use safetensors::SafeTensors;
use serde_json::{Map, Value, json};
use tempfile::TempDir;

/// A tensor as a file holds it.
#[derive(Clone)]
pub struct Entry {
    name: &'static str,
    dtype: String,
    shape: Vec<usize>,
    bytes: Vec<u8>,
}

pub fn raw(name: &'static str, dtype: &str, shape: &[usize], bytes: Vec<u8>) -> Entry {
    Entry { name, dtype: dtype.into(), shape: shape.to_vec(), bytes }
}

pub fn floats(name: &'static str, dtype: DType, shape: &[usize], values: &[f32]) -> Entry {
    let buffer = Buffer::from_f32(&Device::cpu().unwrap(), values, dtype, shape).unwrap();
    raw(name, &dtype.name().to_uppercase(), shape, buffer.to_bytes().unwrap())
}

pub fn random(name: &'static str, dtype: DType, shape: &[usize]) -> Entry {
    let seed = name.bytes().map(u64::from).sum();
    floats(name, dtype, shape, Random::new(seed).normal(dtype, shape).values())
}

pub fn i64s(name: &'static str, values: &[i64]) -> Entry {
    raw(name, "I64", &[values.len()], values.iter().flat_map(|value| value.to_le_bytes()).collect())
}

/// Random q, k and v: 9 queries in 4 heads and 12 keys in 2, after the axes of `batch`.
pub fn qkv(dtype: DType, batch: &[usize]) -> Vec<Entry> {
    let shapes = [("q", [9, 4, 16]), ("k", [12, 2, 16]), ("v", [12, 2, 8])];
    shapes.map(|(name, shape)| random(name, dtype, &[batch, &shape].concat())).into()
}

/// A safetensors file whose data starts at an odd offset, as it may from a writer that does not pad.
pub fn file_bytes(entries: &[Entry]) -> Vec<u8> {
    let (mut header, mut data) = (Map::new(), Vec::new());
    for Entry { name, dtype, shape, bytes } in entries {
        let offsets = [data.len(), data.len() + bytes.len()];
        header.insert(
            name.to_string(),
            json!({ "dtype": dtype, "shape": shape, "data_offsets": offsets }),
        );
        data.extend(bytes);
    }
    let mut header = Value::from(header).to_string().into_bytes();
    header.resize(header.len() | 1, b' ');
    [&(header.len() as u64).to_le_bytes()[..], &header, &data].concat()
}

/// A folder to run in, whose input file is `in.safetensors`.
pub struct Folder(TempDir);

impl Folder {
    pub fn empty() -> Self {
        Self(TempDir::new().unwrap())
    }

    pub fn with_bytes(bytes: &[u8]) -> Self {
        let folder = Self::empty();
        std::fs::write(folder.path("in.safetensors"), bytes).unwrap();
        folder
    }

    pub fn with(entries: &[Entry]) -> Self {
        Self::with_bytes(&file_bytes(entries))
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn file_count(&self) -> usize {
        self.0.path().read_dir().unwrap().count()
    }

    /// `words` are split at spaces.
    pub fn command(&self, words: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_onchip"));
        command
            .args(words.split_whitespace())
            .current_dir(self.0.path())
            .env_remove("ONCHIP_REQUIRE");
        command
    }

    pub fn run(&self, words: &str) -> Run {
        Run::of(&mut self.command(words))
    }

    /// Runs attention from `in.safetensors` to `out.safetensors`.
    pub fn attention(&self, flags: &str) -> Run {
        self.run(&format!("attention in.safetensors -o out.safetensors {flags}"))
    }

    pub fn output(&self) -> Vec<u8> {
        std::fs::read(self.path("out.safetensors")).unwrap()
    }

    /// The shape and values of an f32 result.
    pub fn result(&self, name: &str) -> (Vec<usize>, Vec<f32>) {
        let bytes = self.output();
        let tensor = SafeTensors::deserialize(&bytes).unwrap().tensor(name).unwrap();
        assert_eq!(tensor.dtype(), safetensors::Dtype::F32);
        let values = tensor.data().as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes));
        (tensor.shape().to_vec(), values.collect())
    }
}

#[derive(Debug)]
pub struct Run {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Run {
    pub fn of(command: &mut Command) -> Self {
        let Output { status, stdout, stderr } = command.output().unwrap();
        let [stdout, stderr] = [stdout, stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        Self { code: status.code(), stdout, stderr }
    }

    #[track_caller]
    pub fn ok(self) -> Self {
        assert_eq!(self.code, Some(0), "{self:?}");
        self
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap()
    }

    /// Exit code 2, no result, and one message that has all the words.
    #[track_caller]
    pub fn refused(&self, words: &[&str]) {
        assert_eq!((self.code, self.stdout.as_str()), (Some(2), ""), "{self:?}");
        assert_eq!(self.stderr.matches("error:").count(), 1, "{self:?}");
        assert!(words.iter().all(|word| self.stderr.contains(word)), "{words:?} in {self:?}");
    }
}

pub fn example() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../examples/smollm2-attention.safetensors")
}

/// Whether there is a CUDA device to test on. If not, says that `what` is skipped.
pub fn has_cuda(what: &str) -> bool {
    available("cuda", what, Device::cuda(0))
}
