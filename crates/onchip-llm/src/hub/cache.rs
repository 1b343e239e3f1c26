//! One model's folder in the cache that all of the Hub's clients share.
//!
//! `blobs/HASH` holds each file, `snapshots/COMMIT/NAME` links to it, `refs/BRANCH` names a commit, and
//! `.no_exist/COMMIT/NAME` records that a commit has no such file.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use crate::error::{Error, Result, error};

pub(super) struct Cache {
    folder: PathBuf,
    locks: PathBuf,
}

impl Cache {
    pub fn new(root: &Path, repository: &str) -> Self {
        let name = format!("models--{}", repository.replace('/', "--"));
        Self { folder: root.join(&name), locks: root.join(".locks").join(name) }
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    pub fn blob(&self, hash: &str) -> PathBuf {
        self.folder.join("blobs").join(hash)
    }

    /// The commit that a revision named when it was last fetched.
    pub fn commit(&self, revision: &str) -> Option<String> {
        let named = fs::read_to_string(self.folder.join("refs").join(revision));
        Some(named.as_deref().unwrap_or(revision).trim().into())
            .filter(|commit: &String| is_hash(commit, 40))
    }

    pub fn set_commit(&self, revision: &str, commit: &str) -> Result<()> {
        if self.commit(revision).is_some_and(|known| known == commit) {
            return Ok(());
        }
        let draft = self.blob(&format!("{commit}.{}.incomplete", std::process::id()));
        create(&draft, |draft| fs::write(draft, commit))?;
        create(&self.folder.join("refs").join(revision), |path| fs::rename(&draft, path))
    }

    pub fn is_absent(&self, commit: &str, name: &str) -> bool {
        self.absence(commit, name).exists()
    }

    /// A cache that cannot be written to only means asking again.
    pub fn set_absent(&self, commit: &str, name: &str) {
        let _ = create(&self.absence(commit, name), File::create);
    }

    /// Waits for any other process that is fetching the blob. The lock ends with the file, or the process.
    pub fn lock(&self, hash: &str) -> Result<File> {
        let file = create(&self.locks.join(format!("{hash}.lock")), File::create)?;
        // Some network file systems have no locks. The checks of size and hash still hold there.
        let _ = file.lock();
        Ok(file)
    }

    /// Gives a blob its name in a snapshot.
    pub fn link(&self, hash: &str, commit: &str, name: &str) -> Result<()> {
        create(&self.snapshot(commit).join(name), |path| {
            if path.exists() {
                return Ok(());
            }
            // A link whose blob was deleted may be in the way.
            let _ = fs::remove_file(path);
            #[cfg(unix)]
            if std::os::unix::fs::symlink(Path::new("../../blobs").join(hash), path).is_ok() {
                return Ok(());
            }
            fs::rename(self.blob(hash), path)
        })
    }

    fn absence(&self, commit: &str, name: &str) -> PathBuf {
        self.folder.join(".no_exist").join(commit).join(name)
    }
}

pub(super) fn is_hash(text: &str, digits: usize) -> bool {
    text.len() == digits && text.bytes().all(|digit| digit.is_ascii_hexdigit())
}

/// Makes the folders above `path`, and then the file.
pub(super) fn create<'a, T>(
    path: &'a Path,
    make: impl FnOnce(&'a Path) -> io::Result<T>,
) -> Result<T> {
    let folders = path.parent().map_or(Ok(()), fs::create_dir_all);
    folders.and_then(|()| make(path)).map_err(|cause| unwritable(path, &cause))
}

pub(super) fn unwritable(path: &Path, cause: &io::Error) -> Error {
    error!(
        Io,
        "cannot write {}: {cause}; make room, or name another folder in HF_HUB_CACHE",
        path.display()
    )
}
