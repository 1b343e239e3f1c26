//! A number that tells one model from another, so that none is given another's keys and values.

use std::fs::File;
use std::hash::Hasher;
use std::io::{self, Read};

use twox_hash::XxHash64;

use super::Model;
use crate::config::Config;
use crate::error::{Result, error};

const PIECE_BYTES: usize = 256 << 10;

impl Model {
    /// Of every byte of the weights' files, and of all in the config that shapes a key. Saved texts hold it,
    /// so the way to work it out must not change.
    pub(crate) fn fingerprint(&self) -> Result<u64> {
        let work_out = || {
            let mut hasher = XxHash64::with_seed(0);
            for number in numbers(&self.config) {
                hasher.write(&number.to_le_bytes());
            }
            self.files.iter().try_for_each(|file| add_file(&mut hasher, file)).map_err(|cause| {
                error!(Io, "cannot read the model's weights: {cause}; keep its files as they are while it runs")
            })?;
            Ok(hasher.finish())
        };
        self.fingerprint.get_or_init(work_out).clone()
    }
}

fn numbers(config: &Config) -> Vec<u64> {
    let Config { vocabulary, hidden, intermediate, heads, kv_heads, head_dim, eps, .. } = *config;
    let sizes = [vocabulary, hidden, intermediate, heads, kv_heads, head_dim, config.layers()];
    let windows = config.windows.iter().map(|window| window.unwrap_or(0));
    // In f32, so that the last bit of one system's powers does not count.
    let frequencies = config.rope.frequencies().iter().map(|&frequency| frequency as f32);
    let floats = [eps, config.rope.gain()].into_iter().chain(frequencies);
    let sizes = sizes.into_iter().chain(windows).map(|size| size as u64);
    sizes.chain(floats.map(|float| float.to_bits().into())).collect()
}

fn add_file(hasher: &mut XxHash64, file: &File) -> io::Result<()> {
    let mut piece = Vec::with_capacity(PIECE_BYTES);
    while file.take(PIECE_BYTES as u64).read_to_end(&mut piece)? > 0 {
        hasher.write(&piece);
        piece.clear();
    }
    Ok(())
}
