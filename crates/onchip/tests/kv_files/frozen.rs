//! Files of format version 1, which every later release must read. They are never written again.

use std::path::{Path, PathBuf};

use onchip::{Codec, KvCache, KvFormat, SaveOptions, SavedKv};

use super::{answers, codecs, family, options};
use crate::common::{assert_close, cpu};

/// Each with how far its format may be from the pattern.
const SAMPLES: [(KvFormat, Codec, f32); 8] = [
    (KvFormat::F32, Codec::Zstd, 0.0),
    (KvFormat::F16, Codec::Snappy, 1e-6),
    (KvFormat::BF16, Codec::None, 1e-6),
    (KvFormat::Fp8, Codec::Lz4, 0.1),
    (KvFormat::Fp8E5m2, Codec::Zstd, 0.2),
    (KvFormat::Int16, Codec::Lz4, 1e-3),
    (KvFormat::Int8, Codec::Snappy, 0.02),
    (KvFormat::Int4, Codec::Lz4, 0.3),
];

fn path_of(format: KvFormat) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/data/kv-v1/{format}.kv"))
}

/// Those that this build has the codec for.
pub fn samples() -> impl Iterator<Item = (KvFormat, PathBuf, f32)> {
    let readable = SAMPLES.into_iter().filter(|sample| codecs().any(|codec| codec == sample.1));
    readable.map(|(format, _, tolerance)| (format, path_of(format), tolerance))
}

#[test]
fn version_1_is_read() {
    let device = cpu();
    let (mut exact, batch) = family(&device, KvFormat::F32);
    for (format, path, tolerance) in samples() {
        let saved = SavedKv::open(path).unwrap();
        assert_eq!(
            (saved.lengths(), saved.metadata()),
            (vec![6, 10, 0, 11, 19, 3], &b"frozen"[..])
        );
        let mut cache = KvCache::new(&device, &options(format), 8).unwrap();
        let restored = cache.restore(&device, &saved).unwrap();
        let found = answers(&device, &mut cache, &restored);
        assert_close(&found, &answers(&device, &mut exact, &batch), tolerance);
    }
}

#[test]
fn version_1_is_written() {
    let (device, file) = (cpu(), tempfile::NamedTempFile::new().unwrap().into_temp_path());
    let (cache, batch) = family(&device, KvFormat::BF16);
    let options = SaveOptions::new().codec(Codec::None).metadata(b"frozen");
    cache.save(&device, &batch, &file, &options).unwrap();
    assert!(std::fs::read(file).unwrap() == std::fs::read(path_of(KvFormat::BF16)).unwrap());
}
