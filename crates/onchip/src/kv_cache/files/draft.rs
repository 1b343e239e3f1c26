//! A file that takes the place of another only once it is whole.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

use super::index::MAGIC;

const PREFIX: &str = ".onchip-kv-";
const SUFFIX: &str = ".draft";
/// As many as Linux follows.
const MOST_LINKS: usize = 40;

/// It is removed if it is dropped, and locked for as long as its process lives.
pub(super) struct Draft {
    file: NamedTempFile,
    target: PathBuf,
}

impl Draft {
    /// An empty file beside the one that `path` leads to, with the permissions that one has or would get.
    pub fn beside(path: &Path) -> io::Result<Self> {
        let target = follow(path);
        let earlier = match fs::metadata(&target) {
            Ok(found) => Some(check_replaceable(&target, &found).map(|()| found.permissions())?),
            Err(error) if error.kind() == io::ErrorKind::NotFound => None,
            Err(error) => return Err(error),
        };
        remove_abandoned(folder_of(&target));
        let file = tempfile::Builder::new()
            .prefix(PREFIX)
            .suffix(SUFFIX)
            .make_in(folder_of(&target), |path| File::create_new(path))?;
        // Where there are no locks, no draft is ever taken for abandoned.
        let _ = file.as_file().lock();
        earlier.map(|permissions| file.as_file().set_permissions(permissions)).transpose()?;
        Ok(Self { file, target })
    }

    pub fn file(&self) -> &File {
        self.file.as_file()
    }

    pub fn finish(self) -> io::Result<()> {
        self.file().sync_all()?;
        self.file.persist(&self.target).map_err(|failure| failure.error)?;
        // This makes the new name last through a power cut, on systems that can open a folder.
        let _ = File::open(folder_of(&self.target)).and_then(|folder| folder.sync_all());
        Ok(())
    }
}

/// Where a link leads, even if nothing is there yet.
fn follow(path: &Path) -> PathBuf {
    let next = |path: &PathBuf| Some(folder_of(path).join(fs::read_link(path).ok()?));
    std::iter::successors(Some(path.into()), next).take(MOST_LINKS).last().unwrap_or_default()
}

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Anything but an empty file or another cache is [`AlreadyExists`](io::ErrorKind::AlreadyExists).
fn check_replaceable(path: &Path, found: &fs::Metadata) -> io::Result<()> {
    let mut start = Vec::new();
    if found.is_file() {
        File::open(path)?.take(MAGIC.len() as u64).read_to_end(&mut start)?;
    }
    if !found.is_file() || !MAGIC.starts_with(&start) {
        return Err(io::ErrorKind::AlreadyExists.into());
    }
    if found.permissions().readonly() {
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    Ok(())
}

/// Removes the drafts of processes that were killed. An empty one may be about to be locked.
fn remove_abandoned(folder: &Path) {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let is_draft = |name: &str| name.starts_with(PREFIX) && name.ends_with(SUFFIX);
        if entry.file_name().to_str().is_some_and(is_draft)
            && entry.metadata().is_ok_and(|found| found.is_file() && found.len() > 0)
            && File::open(entry.path()).is_ok_and(|file| file.try_lock().is_ok())
        {
            let _ = fs::remove_file(entry.path());
        }
    }
}
