//! The files of one commit that a model needs.

use std::path::PathBuf;

use super::Progress;
use super::cache::Cache;
use super::client::Client;
use super::download::download;
use crate::config::Config;
use crate::error::{Result, ensure};
use crate::files::{self, CONFIG, WEIGHTS, WEIGHTS_INDEX};

const OPTIONAL: [&str; 5] = [
    files::GENERATION_CONFIG,
    files::TOKENIZER,
    files::TOKENIZER_CONFIG,
    files::SPECIAL_TOKENS,
    files::CHAT_TEMPLATE,
];

pub(super) struct Snapshot<'a> {
    pub cache: &'a Cache,
    /// With none, nothing is downloaded.
    pub client: Option<&'a Client<'a>>,
    pub commit: &'a str,
    pub progress: &'a mut dyn FnMut(Progress<'_>),
}

impl Snapshot<'_> {
    /// Fetches what is lacking and gives the folder, or `None` if the config or the weights cannot be had.
    pub fn complete(&mut self) -> Result<Option<PathBuf>> {
        let folder = self.cache.snapshot(self.commit);
        if !self.fetch(CONFIG)? {
            return Ok(None);
        }
        Config::read(folder.join(CONFIG))?;
        for name in OPTIONAL {
            self.fetch(name)?;
        }
        if self.fetch(WEIGHTS)? {
            return Ok(Some(folder));
        }
        if !self.fetch(WEIGHTS_INDEX)? {
            return Ok(None);
        }
        for shard in files::shard_names(&folder.join(WEIGHTS_INDEX))? {
            if !self.fetch(&shard)? {
                ensure!(
                    self.client.is_none(),
                    InvalidInput,
                    "{WEIGHTS_INDEX} names {shard}, which is missing; use another revision"
                );
                return Ok(None);
            }
        }
        Ok(Some(folder))
    }

    /// Whether the file is there now.
    fn fetch(&mut self, file: &str) -> Result<bool> {
        let Self { cache, commit, .. } = *self;
        if cache.snapshot(commit).join(file).exists() {
            return Ok(true);
        }
        let Some(client) = self.client.filter(|_| !cache.is_absent(commit, file)) else {
            return Ok(false);
        };
        let Some(listing) = client.find(commit, file)? else {
            cache.set_absent(commit, file);
            return Ok(false);
        };
        let (blob, total) = (cache.blob(&listing.hash), listing.size);
        let _lock = cache.lock(&listing.hash)?;
        if !blob.metadata().is_ok_and(|blob| blob.len() == total) {
            let mut progress = |done| (self.progress)(Progress::Downloading { file, done, total });
            download(client, &listing, &blob, &mut progress).map_err(|error| error.about(file))?;
        }
        cache.link(&listing.hash, commit, file)?;
        Ok(true)
    }
}
