//! The two requests that fetch a file from the Hub.

use std::io::Read;
use std::sync::Arc;

use ureq::config::RedirectAuthHeaders;
use ureq::http::Response;
use ureq::tls::{Certificate, RootCerts, TlsConfig};
use ureq::typestate::WithoutBody;
use ureq::{Agent, Body, Proxy, RequestBuilder};

use super::Hub;
use super::cache::is_hash;
use crate::error::{Error, Result, ensure, error};

const MOST_REDIRECTS: usize = 10;

pub(super) struct Client<'a> {
    hub: &'a Hub,
    repository: &'a str,
    agent: Agent,
}

/// What the Hub tells of a file.
pub(super) struct Listing {
    pub url: String,
    pub commit: String,
    /// The name of its blob. For a large file, this is its SHA-256.
    pub hash: String,
    pub size: u64,
}

impl<'a> Client<'a> {
    pub fn new(hub: &'a Hub, repository: &'a str) -> Self {
        // The system's roots, and not a built-in list, so that a company's proxy or mirror is trusted.
        let roots = rustls_native_certs::load_native_certs().certs;
        let roots = roots.iter().map(|root| Certificate::from_der(root).to_owned());
        // It lacks post-quantum key exchange. The provider that has it takes minutes to build.
        #[allow(deprecated)]
        let provider = rustls::crypto::ring::default_provider();
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::Specific(Arc::new(roots.collect())))
            .unversioned_rustls_crypto_provider(Arc::new(provider));
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .proxy(hub.use_proxy.then(Proxy::try_from_env).flatten())
            .user_agent(concat!("onchip/", env!("CARGO_PKG_VERSION")))
            .http_status_as_error(false)
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .timeout_resolve(Some(hub.answer_timeout))
            .timeout_connect(Some(hub.answer_timeout))
            .timeout_per_read(Some(hub.read_timeout));
        Self { hub, repository, agent: config.build().into() }
    }

    /// Gives `None` if there is no such file.
    pub fn find(&self, revision: &str, name: &str) -> Result<Option<Listing>> {
        let Hub { endpoint, answer_timeout, .. } = self.hub;
        let (revision, file) = (escape(revision), escape(name));
        let mut url = format!("{endpoint}/{}/resolve/{revision}/{file}", self.repository);
        for _ in 0..MOST_REDIRECTS {
            let request = self.signed(self.agent.head(&url)).config().max_redirects(0);
            let request = request.timeout_per_read(Some(*answer_timeout)).build();
            let response = request.call().map_err(|cause| self.unreachable(&cause))?;
            // A path leads to a renamed model. Another host has the bytes, but not the headers that we need.
            match header(&response, "location").filter(|to| to.starts_with('/')) {
                Some(path) if response.status().is_redirection() => {
                    url = format!("{}{path}", origin(endpoint))
                }
                _ if response.status() == 404 => return Ok(None),
                _ => return self.check(&response).and_then(|()| listing(url, &response)).map(Some),
            }
        }
        Err(self.unreachable(&ureq::Error::TooManyRedirects))
    }

    /// The file's bytes, and where they start: at `offset`, or at 0 if the server cannot resume.
    pub fn get(&self, url: &str, offset: u64) -> Result<(impl Read + use<>, u64)> {
        let mut request = self.signed(self.agent.get(url));
        if offset > 0 {
            request = request.header("range", format!("bytes={offset}-"));
        }
        let response = request.call().map_err(|cause| self.unreachable(&cause))?;
        self.check(&response)?;
        let start = if response.status() == 206 { offset } else { 0 };
        Ok((response.into_body().into_reader(), start))
    }

    fn signed(&self, request: RequestBuilder<WithoutBody>) -> RequestBuilder<WithoutBody> {
        let request = request.header("accept-encoding", "identity");
        match &self.hub.token {
            Some(token) => request.header("authorization", format!("Bearer {token}")),
            None => request,
        }
    }

    fn check(&self, response: &Response<Body>) -> Result<()> {
        let (endpoint, status) = (&self.hub.endpoint, response.status());
        ensure!(
            !matches!(status.as_u16(), 401 | 403),
            InvalidInput,
            "no such folder, and {endpoint} refuses it ({status}); check the name, and for a gated or private model set HF_TOKEN"
        );
        ensure!(status.as_u16() < 400, Io, "{endpoint} answered {status}; try again later");
        Ok(())
    }

    fn unreachable(&self, cause: &ureq::Error) -> Error {
        error!(
            Io,
            "cannot reach {} ({cause}); check the network, or give a folder", self.hub.endpoint
        )
    }
}

fn listing(url: String, response: &Response<Body>) -> Result<Listing> {
    let header = |name| header(response, name);
    let length = header("content-length").filter(|_| response.status().is_success());
    let size = header("x-linked-size").or(length).and_then(|size| size.parse().ok());
    // These two become file names.
    let commit = header("x-repo-commit").filter(|commit| is_hash(commit, 40));
    let hash = header("x-linked-etag").or(header("etag"));
    let hash = hash.map(|hash| hash.trim_start_matches("W/").trim_matches('"')).filter(|hash| {
        !hash.is_empty() && hash.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
    });
    match (commit, hash, size) {
        (Some(commit), Some(hash), Some(size)) => {
            Ok(Listing { url, commit: commit.into(), hash: hash.into(), size })
        }
        _ => Err(error!(
            Io,
            "{url} gives no commit, hash and size, as a model hub would; check HF_ENDPOINT and any proxy"
        )),
    }
}

fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// The scheme and the host.
fn origin(url: &str) -> &str {
    url.match_indices('/').nth(2).map_or(url, |(end, _)| &url[..end])
}

fn escape(segment: &str) -> String {
    let escaped = segment.bytes().map(|byte| match byte {
        b'-' | b'.' | b'_' | b'0'..=b'9' | b'A'..=b'Z' | b'a'..=b'z' => {
            char::from(byte).to_string()
        }
        _ => format!("%{byte:02X}"),
    });
    escaped.collect()
}
