//! Compiled kernels on disk.
//!
//! An entry is a CUBIN, a driver's pipeline or the outcome of tuning, followed by a checksum, under a name that
//! hashes all that went into it. It is written beside its place and then renamed, so there are no locks, and
//! a damaged entry is only a miss.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::SystemTime;
use std::{env, fs, io, process};

use sha2::{Digest, Sha256};

use crate::error::{Error, Result, error};

const UNFINISHED: &str = "partial";
const CHECKSUM_BYTES: usize = 32;
const KEY_DIGITS: usize = 40;

/// What an entry holds.
#[derive(Clone, Copy)]
pub(crate) enum Kind {
    Cubin,
    Pipeline,
    Tuning,
}

impl Kind {
    const ALL: [Self; 3] = [Self::Cubin, Self::Pipeline, Self::Tuning];

    fn extension(self) -> &'static str {
        match self {
            Self::Cubin => "cubin",
            Self::Pipeline => "pipeline",
            Self::Tuning => "tuning",
        }
    }
}

/// The folder that holds compiled kernels: `ONCHIP_CACHE_DIR`, or `onchip` in the user's cache folder.
///
/// With neither, kernels are compiled again in each process.
pub fn directory() -> Option<PathBuf> {
    let variable = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let system = || match cfg!(windows) {
        true => variable("LOCALAPPDATA"),
        false => variable("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache"))),
    };
    variable("ONCHIP_CACHE_DIR").or_else(|| Some(system()?.join("onchip")))
}

/// One compiled kernel on disk, or the tiles that tuning picked for one.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Entry {
    /// The kernel and the architecture that it was compiled for.
    pub name: String,
    /// Its file.
    pub path: PathBuf,
    /// The file's size.
    pub bytes: u64,
    /// When it was compiled, where the file system records that.
    pub modified: Option<SystemTime>,
}

/// The kernels in [`directory`], by name.
pub fn entries() -> Result<Vec<Entry>> {
    directory().map_or(Ok(Vec::new()), |folder| list(&folder, &Kind::ALL.map(Kind::extension)))
}

/// Removes the kernels in [`directory`], and no other file, and returns what they were.
pub fn clear() -> Result<Vec<Entry>> {
    directory().map_or(Ok(Vec::new()), |folder| clear_in(&folder))
}

fn clear_in(folder: &Path) -> Result<Vec<Entry>> {
    let entries = list(folder, &Kind::ALL.map(Kind::extension))?;
    entries
        .iter()
        .chain(&list(folder, &[UNFINISHED])?)
        .try_for_each(|entry| remove(&entry.path))?;
    Ok(entries)
}

fn remove(path: &Path) -> Result<()> {
    match fs::remove_file(path) {
        Err(cause) if cause.kind() != io::ErrorKind::NotFound => {
            Err(failure("remove", path, &cause))
        }
        _ => Ok(()),
    }
}

fn list(folder: &Path, extensions: &[&str]) -> Result<Vec<Entry>> {
    let files = match fs::read_dir(folder) {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        files => files.map_err(|cause| failure("read", folder, &cause))?,
    };
    let entry = |file: fs::DirEntry| {
        let (path, metadata) = (file.path(), file.metadata().ok()?);
        let mut stem = path.file_stem()?.to_str()?;
        if path.extension()? == UNFINISHED {
            let writer;
            (stem, writer) = stem.rsplit_once('.')?;
            let (process, count) = writer.split_once('-')?;
            process.parse::<u64>().and(count.parse::<u64>()).ok()?;
        }
        let (name, key) = stem.rsplit_once('-')?;
        let ours = key.len() == KEY_DIGITS && key.bytes().all(|digit| digit.is_ascii_hexdigit());
        let name = name.to_owned();
        (ours && metadata.is_file() && extensions.contains(&path.extension()?.to_str()?)).then(
            || Entry { name, path, bytes: metadata.len(), modified: metadata.modified().ok() },
        )
    };
    let mut entries: Vec<Entry> = files.flatten().filter_map(entry).collect();
    entries.sort_by(|a, b| a.path.cmp(&b.path));
    Ok(entries)
}

fn failure(verb: &str, path: &Path, cause: &io::Error) -> Error {
    error!(
        Io,
        "cannot {verb} {}: {cause}; mend that, or move the kernel cache with ONCHIP_CACHE_DIR",
        path.display()
    )
    .caused_by(cause)
}

/// The place of one kernel, whether or not it is there yet.
pub(crate) struct Slot {
    folder: Option<PathBuf>,
    stem: String,
    kind: Kind,
}

impl Slot {
    pub fn new<'a>(kind: Kind, name: &str, inputs: impl Iterator<Item = &'a str>) -> Self {
        // Lengths go in too, so that text cannot slide from one input into the next.
        let hash = inputs.fold(Sha256::new(), |hash, input| {
            hash.chain_update((input.len() as u64).to_le_bytes()).chain_update(input)
        });
        let key: String =
            hash.finalize()[..KEY_DIGITS / 2].iter().map(|byte| format!("{byte:02x}")).collect();
        Self { folder: directory(), stem: format!("{name}-{key}"), kind }
    }

    pub fn key(&self) -> &str {
        &self.stem
    }

    pub fn load(&self) -> Option<Vec<u8>> {
        let mut code = fs::read(self.file(self.folder.as_ref()?, self.kind.extension())).ok()?;
        let checksum = code.split_off(code.len().checked_sub(CHECKSUM_BYTES)?);
        (checksum == self.checksum(&code)).then_some(code)
    }

    pub fn store(&self, code: &[u8]) -> Result<()> {
        static WRITES: AtomicU64 = AtomicU64::new(0);
        let folder = (self.folder.as_ref())
            .ok_or_else(|| error!(Io, "there is no cache folder; set ONCHIP_CACHE_DIR"))?;
        let writer =
            format!("{}-{}.{UNFINISHED}", process::id(), WRITES.fetch_add(1, Ordering::Relaxed));
        let unfinished = self.file(folder, &writer);
        let written = fs::create_dir_all(folder)
            .and_then(|()| fs::write(&unfinished, [code, &self.checksum(code)].concat()))
            .and_then(|()| fs::rename(&unfinished, self.file(folder, self.kind.extension())));
        written.map_err(|cause| {
            let _ = fs::remove_file(&unfinished);
            failure("write to", folder, &cause)
        })
    }

    #[cfg(feature = "cuda")]
    pub fn remove(&self) -> Result<()> {
        self.folder.iter().try_for_each(|folder| remove(&self.file(folder, self.kind.extension())))
    }

    fn file(&self, folder: &Path, extension: &str) -> PathBuf {
        folder.join(format!("{}.{extension}", self.stem))
    }

    /// Covers the name too, so that one kernel's file cannot pass for another's.
    fn checksum(&self, code: &[u8]) -> [u8; CHECKSUM_BYTES] {
        Sha256::new().chain_update(&self.stem).chain_update(code).finalize().into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn slot(folder: &Path, inputs: &[&str]) -> Slot {
        Slot {
            folder: Some(folder.into()),
            ..Slot::new(Kind::Cubin, "kernel-sm_90a", inputs.iter().copied())
        }
    }

    #[test]
    fn only_the_same_inputs_find_an_entry() {
        let folder = tempfile::tempdir().unwrap();
        slot(folder.path(), &["ab", "c"]).store(b"code").unwrap();
        assert_eq!(slot(folder.path(), &["ab", "c"]).load().unwrap(), b"code");
        assert_eq!(slot(folder.path(), &["a", "bc"]).load(), None);
    }

    #[test]
    fn a_damaged_or_misnamed_entry_is_a_miss() {
        let folder = tempfile::tempdir().unwrap();
        let (one, other) = (slot(folder.path(), &["one"]), slot(folder.path(), &["other"]));
        one.store(b"code").unwrap();
        let file = one.file(folder.path(), "cubin");
        let whole = fs::read(&file).unwrap();
        fs::copy(&file, other.file(folder.path(), "cubin")).unwrap();
        assert_eq!(other.load(), None);
        for damaged in [&[][..], &whole[..whole.len() - 1], &[b"cove", &whole[4..]].concat()] {
            fs::write(&file, damaged).unwrap();
            assert_eq!(one.load(), None);
        }
    }

    #[test]
    fn clearing_leaves_other_files() {
        let folder = tempfile::tempdir().unwrap();
        let ours = slot(folder.path(), &["one"]);
        ours.store(b"code").unwrap();
        fs::write(ours.file(folder.path(), "7-0.partial"), "").unwrap();
        let others = [
            ours.file(folder.path(), "backup.cubin"),
            ours.file(folder.path(), "safetensors.partial"),
            folder.path().join("my-own.cubin"),
        ];
        others.iter().for_each(|path| fs::write(path, "").unwrap());
        let cleared = clear_in(folder.path()).unwrap();
        assert_eq!(cleared.iter().map(|entry| &entry.name).collect::<Vec<_>>(), ["kernel-sm_90a"]);
        assert!(others.iter().all(|path| path.exists()));
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), others.len());
    }
}
