use std::path::PathBuf;
use std::time::Duration;

use onchip_llm::WeightType::Stored;
use onchip_llm::{Hub, Progress, Result};
use serde_json::json;
use tempfile::TempDir;

use crate::mock_hub::{MockHub, sha256};
use crate::support::*;

const NAME: &str = "owner/name";
const WEIGHTS: &str = "model.safetensors";

fn setup(files: Files) -> (MockHub, Hub, TempDir) {
    let (server, cache) = (MockHub::new(files), TempDir::new().unwrap());
    let hub = Hub::new(&server.url, cache.path()).timeout(Duration::from_secs(300));
    (server, hub, cache)
}

fn tiny() -> Files {
    model_files(json!({}), &tensors())
}

fn fetch(hub: &Hub) -> Result<PathBuf> {
    hub.fetch(NAME, |_| {})
}

#[track_caller]
fn assert_whole(folder: Result<PathBuf>) {
    assert!(std::fs::read(folder.unwrap().join(WEIGHTS)).unwrap() == tiny()[WEIGHTS]);
}

#[test]
fn a_sharded_model_is_downloaded_once_into_the_standard_layout() {
    let (server, hub, cache) = setup(sharded_files());
    let mut finished = Vec::new();
    let snapshot = hub.fetch(NAME, |progress| match progress {
        Progress::Downloading { file, done, total, .. } if done == total => {
            finished.push(file.to_owned())
        }
        _ => {}
    });
    assert_eq!(
        finished,
        ["config.json", "model.safetensors.index.json", "a.safetensors", "b.safetensors"]
    );
    let (root, commit) = (cache.path().join("models--owner--name"), "a".repeat(40));
    assert_eq!(snapshot.unwrap(), root.join("snapshots").join(&commit));
    assert_eq!(std::fs::read_to_string(root.join("refs/main")).unwrap(), commit);

    server.requests();
    assert_eq!(logits(fetch(&hub).unwrap(), Stored), logits(folder(&sharded_files()), Stored));
    assert_eq!(server.requests().len(), 1, "only the branch's commit is asked for");
    let offline = hub.offline(true);
    assert_eq!(
        fetch(&offline).unwrap(),
        offline.fetch(&format!("{NAME}@{commit}"), |_| {}).unwrap()
    );
    assert_refused(offline.fetch("owner/name@other", |_| {}), &["HF_HUB_OFFLINE"]);
    assert!(server.requests().is_empty());
}

#[test]
fn a_truncated_download_is_refused_and_then_resumed() {
    for ignores_ranges in [false, true] {
        let (server, hub, _cache) = setup(tiny());
        server.state().cut_at = Some(5000);
        assert_refused(fetch(&hub), &[WEIGHTS, "truncated at 5000", "resume"]);
        assert_refused(fetch(&hub.clone().offline(true)), &["no whole copy"]);

        server.requests();
        server.state().cut_at = None;
        server.state().ignores_ranges = ignores_ranges;
        assert_whole(fetch(&hub));
        assert!(server.requests().last().unwrap().contains("range: bytes=5000-"));
    }
}

#[test]
fn damaged_bytes_are_not_kept() {
    let (server, hub, _cache) = setup(tiny());
    server.state().spoils_weights = true;
    assert_refused(fetch(&hub), &[WEIGHTS, "SHA-256"]);
    server.state().spoils_weights = false;
    assert_whole(fetch(&hub));

    // What a user does when loading says that a cached file is truncated.
    let file = fetch(&hub).unwrap().join(WEIGHTS);
    std::fs::write(&file, b"short").unwrap();
    std::fs::remove_file(&file).unwrap();
    assert_whole(fetch(&hub));
}

#[test]
fn the_last_whole_version_serves_when_the_hub_does_not() {
    let (server, hub, _cache) = setup(tiny());
    let first = fetch(&hub).unwrap();
    server.state().commit = "b".repeat(40);
    server.state().files.insert(WEIGHTS, file_bytes(&tensors(), 1));
    server.state().cut_at = Some(100);
    assert_refused(fetch(&hub), &["truncated"]);

    server.state().status = Some(503);
    let mut told = String::new();
    let folder = hub.fetch(NAME, |progress| told = format!("{progress:?}"));
    assert_eq!(folder.unwrap(), first);
    assert!(told.contains("UsingCache") && told.contains("503"), "{told}");
}

#[test]
fn redirects_are_followed_and_the_token_stays_with_the_hub() {
    let ((server, hub, _cache), storage) = (setup(tiny()), MockHub::new(tiny()));
    server.state().storage = Some(storage.url.replace("127.0.0.1", "localhost"));
    let hub = hub.token("secret\n");
    assert_whole(hub.fetch("owner/old-name", |_| {}));
    assert!(
        server.requests().iter().all(|request| request.contains("authorization: bearer secret"))
    );
    let requests = storage.requests();
    assert!(requests.len() == 1 && !requests[0].contains("secret"), "{requests:?}");
    assert!(!format!("{hub:?}").contains("secret"));
}

#[test]
fn a_model_that_cannot_run_is_refused_before_its_weights_are_fetched() {
    let (server, hub, _cache) = setup(model_files(json!({ "model_type": "gpt2" }), &tensors()));
    assert_refused(fetch(&hub), &[NAME, "gpt2"]);
    assert!(server.requests().iter().all(|request| request.contains("config.json")));

    let (_server, hub, _cache) = setup([("config.json", config(json!({})).into())].into());
    assert_refused(fetch(&hub), &["no safetensors"]);
}

#[test]
fn bad_names_and_bad_answers_are_refused() {
    let (server, hub, cache) = setup(tiny());
    for name in ["name", "a/b/c", "../b", "a/b c", "a/b@", "a/b@../x", ""] {
        assert_refused(hub.fetch(name, |_| {}), &["owner/name"]);
    }
    assert!(server.requests().is_empty());
    assert_refused(hub.fetch("owner/other", |_| {}), &["owner/other", "check the name"]);
    server.state().commit = "../elsewhere".into();
    assert_refused(fetch(&hub), &["no commit", "HF_ENDPOINT"]);
    server.state().status = Some(401);
    assert_refused(fetch(&hub), &["401", "HF_TOKEN"]);
    server.state().is_silent = true;
    assert_refused(fetch(&hub.timeout(Duration::from_millis(100))), &["cannot reach", "timeout"]);
    assert_eq!(cache.path().read_dir().unwrap().count(), 0);
}

#[test]
fn fuzzing_what_the_hub_tells_of_the_weights_gives_them_whole_or_an_error() {
    let (server, weights) = (MockHub::new(tiny()), tiny().remove(WEIGHTS).unwrap());
    let (commit, hash, size) = ("a".repeat(40), sha256(&weights), weights.len());
    let samples = [
        format!("200 OK\r\netag: W/\"{hash}\"\r\ncontent-length: {size}"),
        format!("302 Found\r\nx-linked-etag: \"{hash}\"\r\nx-linked-size: {size}"),
    ]
    .map(|own| format!("HTTP/1.1 {own}\r\nx-repo-commit: {commit}\r\nconnection: close\r\n\r\n"));
    onchip_check::fuzz(&samples, 60, |answer| {
        server.state().weights_head = Some(answer.into());
        let cache = TempDir::new().unwrap();
        let folder = fetch(&Hub::new(&server.url, cache.path()));
        folder.map(|folder| assert_whole(Ok(folder))).is_ok()
    });
}
