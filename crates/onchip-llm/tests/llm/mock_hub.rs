//! A model hub on the loopback address, which can be told to misbehave.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};

use crate::support::Files;

#[derive(Default)]
pub struct State {
    pub files: Files,
    pub commit: String,
    /// Answers everything with this status.
    pub status: Option<u16>,
    /// Takes requests, and never answers.
    pub is_silent: bool,
    /// Sends the weights no further than this offset.
    pub cut_at: Option<usize>,
    pub ignores_ranges: bool,
    pub spoils_weights: bool,
    /// The whole answer to a HEAD request for the weights.
    pub weights_head: Option<Vec<u8>>,
    /// Sends requests for weights on to this URL, as the real one does.
    pub storage: Option<String>,
    /// The head of each request, in lower case.
    pub requests: Vec<String>,
}

pub struct MockHub {
    pub url: String,
    state: Arc<Mutex<State>>,
}

impl MockHub {
    pub fn new(files: Files) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let state =
            Arc::new(Mutex::new(State { files, commit: "a".repeat(40), ..State::default() }));
        let shared = state.clone();
        std::thread::spawn(move || {
            let mut unanswered = Vec::new();
            for mut stream in listener.incoming().flatten() {
                let request = read_head(&stream);
                let mut state = shared.lock().unwrap();
                if state.is_silent {
                    unanswered.push(stream);
                } else {
                    let _ = stream.write_all(&state.answer(&request));
                }
                state.requests.push(request);
            }
        });
        Self { url, state }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    /// The requests since the last call.
    pub fn requests(&self) -> Vec<String> {
        std::mem::take(&mut self.state().requests)
    }
}

pub fn sha256(bytes: &[u8]) -> String {
    let digest = ring::digest::digest(&ring::digest::SHA256, bytes);
    digest.as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

fn read_head(stream: &TcpStream) -> String {
    let lines =
        BufReader::new(stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty());
    lines.collect::<Vec<_>>().join("\n").to_lowercase()
}

impl State {
    fn answer(&self, request: &str) -> Vec<u8> {
        let head = |status: u16, headers: &str, length: usize| {
            format!("HTTP/1.1 {status} X\r\n{headers}connection: close\r\ncontent-length: {length}\r\n\r\n").into_bytes()
        };
        let path = request.split(' ').nth(1).unwrap_or_default();
        let name = path.rsplit('/').next().unwrap_or_default();
        if let Some(rest) = path.strip_prefix("/owner/old-name/") {
            return head(307, &format!("location: /owner/name/{rest}\r\n"), 0);
        }
        let file = self.files.get(name).filter(|_| path.starts_with("/owner/name/resolve/"));
        let (None, Some(file)) = (self.status, file) else {
            return head(self.status.unwrap_or(404), "", 0);
        };

        let hash = sha256(file);
        let commit = format!("x-repo-commit: {}\r\n", self.commit);
        let is_weights = name.ends_with(".safetensors");
        if let Some(answer) = &self.weights_head
            && is_weights
            && request.starts_with("head")
        {
            return answer.clone();
        }
        if let Some(storage) = self.storage.as_ref().filter(|_| is_weights) {
            let linked = format!("x-linked-etag: \"{hash}\"\r\nx-linked-size: {}\r\n", file.len());
            return head(302, &format!("{commit}{linked}location: {storage}{path}\r\n"), 0);
        }
        let range = request.split_once("range: bytes=").filter(|_| !self.ignores_ranges);
        let start = range.map_or(0, |(_, rest)| rest.split('-').next().unwrap().parse().unwrap());
        let status = if range.is_some() { 206 } else { 200 };
        let mut answer =
            head(status, &format!("{commit}etag: W/\"{hash}\"\r\n"), file.len() - start);
        if request.starts_with("get") {
            answer.extend(&file[start..self.cut_at.filter(|_| is_weights).unwrap_or(file.len())]);
            *answer.last_mut().unwrap() ^= u8::from(is_weights && self.spoils_weights);
        }
        answer
    }
}
