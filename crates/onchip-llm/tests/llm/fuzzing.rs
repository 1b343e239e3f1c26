//! Each file of a model, spoiled a little, is read or refused, and never causes a panic.

use std::fs;
use std::path::Path;

use onchip::{Device, KvCache, SaveOptions, SavedKv};
use onchip_check::fuzz;
use onchip_llm::{
    ChatTemplate, Config, Message, Result, SavedText, Session, SessionOptions, WeightType,
};
use serde_json::json;

use crate::support::*;

/// Some file systems would wait for the disk if the old file were written over.
fn replace(path: &Path, bytes: &[u8]) {
    let _ = fs::remove_file(path);
    fs::write(path, bytes).unwrap();
}

fn generate(folder: &Path) -> Result<()> {
    let model = load(folder, WeightType::Stored)?;
    Session::new(&model, &SessionOptions::new(4))?.feed(&[3, 1]).map(drop)
}

/// A model that loads must also run.
fn fuzz_file(files: &Files, name: &str, samples: &[Vec<u8>], whole: impl Fn(&[u8]) -> Vec<u8>) {
    let folder = folder(files);
    fuzz(samples, 400, |bytes| {
        replace(&folder.path().join(name), &whole(bytes));
        generate(folder.path()).is_ok()
    });
}

fn configs() -> Vec<Vec<u8>> {
    let changes = [
        json!({ "model_type": "mistral", "sliding_window": 9, "head_dim": 8, "rms_norm_eps": 0.001 }),
        json!({ "rope_theta": 500.0, "eos_token_id": [1, 2], "rope_scaling": {
            "rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64,
            "beta_fast": 32, "beta_slow": 1,
        } }),
        json!({ "rope_scaling": {
            "rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 64,
            "low_freq_factor": 1.0, "high_freq_factor": 4.0,
        } }),
    ];
    changes.map(|changes| config(changes).into()).into()
}

#[test]
fn a_config() {
    let read = |bytes: &[u8]| Config::from_json(&String::from_utf8_lossy(bytes));
    assert!(fuzz(&configs(), 3000, |bytes| read(bytes).is_ok_and(|x| x.parameters() > 0)) > 0);
    let files = model_files(json!({}), &tensors());
    fuzz_file(&files, "config.json", &configs(), <[u8]>::to_vec);
    let ends = [br#"{"eos_token_id": [1, 2]}"#.to_vec()];
    fuzz_file(&files, "generation_config.json", &ends, <[u8]>::to_vec);
}

#[test]
fn a_checkpoint_and_its_index() {
    let (files, name) = (model_files(json!({}), &tensors()), "model.safetensors");
    let length = u64::from_le_bytes(*files[name].first_chunk().unwrap()) as usize;
    let (header, data) = files[name][8..].split_at(length);
    fuzz_file(&files, name, &[files[name].clone()], <[u8]>::to_vec);
    fuzz_file(&files, name, &[header.to_vec()], |header| {
        [&(header.len() as u64).to_le_bytes(), header, data].concat()
    });
    let (files, name) = (sharded_files(), "model.safetensors.index.json");
    fuzz_file(&files, name, &[files[name].clone()], <[u8]>::to_vec);
}

#[test]
fn a_chat_template() {
    let source = "{{ bos_token }}{% for message in messages[0:2] %}{% generation %}\
        {{ message.content.strip() }}{% endgeneration %}{% endfor %}{{ strftime_now('%d %b %Y') }}";
    let named = json!([{ "name": "default", "template": source }]);
    let configs = [json!(source), named].map(|template| {
        json!({ "chat_template": template, "bos_token": { "content": "<s>" } }).to_string()
    });
    let folder = folder(&[].into());
    let accepted = fuzz(&configs, 500, |bytes| {
        replace(&folder.path().join("tokenizer_config.json"), bytes);
        let template = ChatTemplate::load(folder.path()).ok().flatten();
        template.is_some_and(|template| template.render(&[Message::new("user", "hi")]).is_ok())
    });
    assert!(accepted > 0);
}

/// The library's own tests spoil the rest of such a file.
#[test]
fn the_tokens_of_a_saved_text() {
    let frozen = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/llm/text-v1.kv");
    let (device, saved) = (Device::cpu().unwrap(), SavedKv::open(frozen).unwrap());
    let mut cache = KvCache::new(&device, &saved.options(), 4).unwrap();
    let (text, folder) = (cache.restore(&device, &saved).unwrap(), folder(&[].into()));
    let path = folder.path().join("text");
    let accepted = fuzz(&[saved.metadata()], 100, |bytes| {
        cache.save(&device, &text, &path, &SaveOptions::new().metadata(bytes)).unwrap();
        SavedText::open(&path).is_ok_and(|text| [text.tokens().len()] == *saved.lengths())
    });
    assert!(accepted > 0);
}
