//! Downloads from the Hugging Face Hub, into the cache that its other clients use.

mod cache;
mod client;
mod download;
mod snapshot;

use std::path::PathBuf;
use std::time::Duration;
use std::{env, fmt, fs};

use crate::error::{Result, ensure, error};
use crate::files::CONFIG;
use cache::Cache;
use client::Client;
use snapshot::Snapshot;

const ENDPOINT: &str = "https://huggingface.co";
const TIMEOUT: Duration = Duration::from_secs(10);

/// A model hub, and the folder that its files are kept in.
#[derive(Clone)]
pub struct Hub {
    endpoint: String,
    cache: PathBuf,
    token: Option<String>,
    offline: bool,
    use_proxy: bool,
    answer_timeout: Duration,
    read_timeout: Duration,
}

/// What [`Hub::fetch`] tells while it works.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Progress<'a> {
    /// More of a file has arrived.
    #[non_exhaustive]
    Downloading {
        /// The file's name.
        file: &'a str,
        /// The bytes so far.
        done: u64,
        /// The file's size.
        total: u64,
    },
    /// The hub could not be asked for a newer version, for this reason, so the cached one is used.
    UsingCache(&'a crate::Error),
}

impl Hub {
    /// The hub at this URL, reached with no proxy and no token.
    pub fn new(endpoint: &str, cache: impl Into<PathBuf>) -> Self {
        Self {
            endpoint: endpoint.trim_end_matches('/').into(),
            cache: cache.into(),
            token: None,
            offline: false,
            use_proxy: false,
            answer_timeout: TIMEOUT,
            read_timeout: TIMEOUT,
        }
    }

    /// The hub, cache, token, timeouts and proxy that the `HF_*` and `HTTPS_PROXY` variables give, as the
    /// Hub's Python client reads them.
    pub fn from_env() -> Result<Self> {
        let text = |name: &str| env::var(name).ok().filter(|value| !value.is_empty());
        let flag = |name| {
            text(name)
                .is_some_and(|value| matches!(&*value.to_lowercase(), "1" | "on" | "yes" | "true"))
        };
        let path = |name| {
            let path = PathBuf::from(env::var_os(name).filter(|path| !path.is_empty())?);
            let at_home =
                path.strip_prefix("~").ok().and_then(|rest| Some(env::home_dir()?.join(rest)));
            at_home.or(Some(path))
        };
        let seconds = |name: &str| match text(name).map(|value| value.trim().parse::<f64>()) {
            None => Ok(TIMEOUT),
            Some(Ok(seconds)) if seconds > 0.0 => {
                Ok(Duration::from_secs_f64(seconds.min(86_400.0)))
            }
            Some(_) => Err(error!(InvalidInput, "{name} is not a time; give seconds above 0")),
        };

        let caches = || path("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
        let home = path("HF_HOME").or_else(|| Some(caches()?.join("huggingface")));
        let in_home = |name| Some(home.as_ref()?.join(name));
        let cache = path("HF_HUB_CACHE").or(path("HUGGINGFACE_HUB_CACHE")).or(in_home("hub"));
        let cache = cache
            .ok_or_else(|| error!(Io, "there is no home folder to keep models in; set HF_HOME"))?;
        let saved = || fs::read_to_string(path("HF_TOKEN_PATH").or(in_home("token"))?).ok();
        let token = match flag("HF_HUB_DISABLE_IMPLICIT_TOKEN") {
            true => None,
            false => text("HF_TOKEN").or(text("HUGGING_FACE_HUB_TOKEN")).or_else(saved),
        };
        let hub = Self {
            offline: flag("HF_HUB_OFFLINE") || flag("TRANSFORMERS_OFFLINE"),
            use_proxy: true,
            answer_timeout: seconds("HF_HUB_ETAG_TIMEOUT")?,
            read_timeout: seconds("HF_HUB_DOWNLOAD_TIMEOUT")?,
            ..Self::new(text("HF_ENDPOINT").as_deref().unwrap_or(ENDPOINT), cache)
        };
        Ok(hub.token(&token.unwrap_or_default()))
    }

    /// Signs in, as gated and private models need. The token goes to no other host.
    #[must_use]
    pub fn token(self, token: &str) -> Self {
        Self {
            token: Some(token.trim()).filter(|token| !token.is_empty()).map(String::from),
            ..self
        }
    }

    /// Uses only what is in the cache.
    #[must_use]
    pub fn offline(self, offline: bool) -> Self {
        Self { offline, ..self }
    }

    /// How long the hub may stay silent. The default is 10 seconds.
    #[must_use]
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { answer_timeout: timeout, read_timeout: timeout, ..self }
    }

    /// Gives the folder of the model `owner/name` or `owner/name@revision`, after downloading whatever it
    /// lacks. A model that cannot run is refused before its weights are fetched.
    pub fn fetch(&self, name: &str, mut progress: impl FnMut(Progress<'_>)) -> Result<PathBuf> {
        self.fetch_files(name, &mut progress).map_err(|error| error.about(name))
    }

    fn fetch_files(&self, name: &str, progress: &mut dyn FnMut(Progress<'_>)) -> Result<PathBuf> {
        let (repository, revision) = name.split_once('@').unwrap_or((name, "main"));
        ensure!(
            repository.split('/').count() == 2
                && repository.split('/').chain(revision.split('/')).all(is_word),
            InvalidInput,
            "no such folder; give a model's folder, or its name on the hub as owner/name"
        );
        let cache = Cache::new(&self.cache, repository);
        let cached = |progress: &mut dyn FnMut(Progress<'_>)| {
            let commit = cache.commit(revision)?;
            Snapshot { cache: &cache, client: None, commit: &commit, progress }
                .complete()
                .transpose()
        };
        if self.offline {
            let folder = self.cache.display();
            return cached(progress).unwrap_or_else(|| {
                Err(error!(Io, "no such folder, and {folder} has no whole copy; unset HF_HUB_OFFLINE to download it"))
            });
        }
        let client = Client::new(self, repository);
        let missing = || {
            error!(
                InvalidInput,
                "no such folder, and {} has no {CONFIG} for it; check the name", self.endpoint
            )
        };
        let commit = match client.find(revision, CONFIG).and_then(|found| found.ok_or_else(missing))
        {
            Ok(listing) => listing.commit,
            Err(error) => {
                let Some(folder) = cached(progress) else { return Err(error) };
                progress(Progress::UsingCache(&error));
                return folder;
            }
        };
        let folder = Snapshot { cache: &cache, client: Some(&client), commit: &commit, progress }
            .complete()?;
        let folder = folder.ok_or_else(|| {
            error!(Unsupported, "it has no safetensors weights; use a model that has")
        })?;
        // Only now, so that a download that breaks off leaves the last whole version in use.
        cache.set_commit(revision, &commit)?;
        Ok(folder)
    }
}

/// Whether it is safe both in a URL and as a folder's name.
fn is_word(text: &str) -> bool {
    let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-._".contains(&byte);
    !text.is_empty() && !text.starts_with('.') && text.bytes().all(allowed)
}

/// The token is left out.
impl fmt::Debug for Hub {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Hub({}, {})", self.endpoint, self.cache.display())
    }
}
