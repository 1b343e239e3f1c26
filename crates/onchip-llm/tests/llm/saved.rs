use std::path::Path;

use onchip::{Codec, Device, KvCache, KvFormat, SaveOptions, SavedKv, SpillOptions, bf16};
use onchip_llm::{Model, SavedText, Session, SessionOptions, WeightType};
use serde_json::{Value, json};

use crate::support::*;

/// Its files are the same on every system and in every release, as the frozen text needs.
fn model(changes: Value, weights: WeightType, step: usize) -> Model {
    let mut tensors = tensors();
    for (index, entry) in tensors.values_mut().enumerate() {
        let value = |at: usize| ((index + at * at * step) % 23) as f32 / 32.0 - 0.35;
        let values = (0..entry.bytes.len() / 2).map(value).map(bf16::from_f32);
        entry.bytes = values.flat_map(bf16::to_le_bytes).collect();
    }
    // Keys in the order of the alphabet, whichever map serde_json has.
    let (mut header, mut data) = (Vec::new(), Vec::new());
    for (name, Entry { shape, bytes, .. }) in tensors {
        let offsets = [data.len(), data.len() + bytes.len()];
        header.push(format!(
            r#""{name}":{{"data_offsets":{offsets:?},"dtype":"BF16","shape":{shape:?}}}"#
        ));
        data.extend(bytes);
    }
    let header = format!("{{{}}}", header.join(","));
    let file = [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &data].concat();
    load(
        folder(&[("config.json", config(changes).into()), ("model.safetensors", file)].into()),
        weights,
    )
    .unwrap()
}

fn text() -> Vec<u32> {
    (0..290).map(|index| index * index % VOCABULARY as u32).collect()
}

fn options() -> SessionOptions {
    SessionOptions::new(290).chunk(100).kv_format(KvFormat::F32)
}

#[test]
fn a_text_goes_on_from_what_it_shares_with_a_saved_one_in_any_budget() {
    let changes = json!({ "model_type": "mistral", "sliding_window": 90 });
    let (model, text, folder) = (model(changes, WeightType::F32, 1), text(), folder(&[].into()));
    let path = folder.path().join("text");
    let session =
        |budget| Session::with_budget(&model, &options(), &SpillOptions::new(budget)).unwrap();
    let mut other = text.clone();
    other[270] += 1;
    let expected = session(usize::MAX).feed(&other).unwrap().to_vec();
    for (writer, reader) in [(usize::MAX, 30_000), (30_000, usize::MAX)] {
        let (mut writer, mut reader) = (session(writer), session(reader));
        writer.feed(&text).unwrap();
        writer.save(&path, Codec::Snappy).unwrap();
        reader.feed(&[1, 2, 3]).unwrap();
        assert_eq!(reader.restore(SavedText::open(&path).unwrap(), &other).unwrap(), 270);
        assert_close(reader.feed(&other[270..]).unwrap(), &expected);
        let spilled = [&writer, &reader].map(|x| x.spilling_cache().map(|x| x.spilled_tokens()));
        assert!(matches!(spilled, [None, Some(250..)] | [Some(250..), None]), "{spilled:?}");
        assert_eq!(reader.tokens(), other);
    }
}

#[test]
fn a_text_of_version_1_is_restored_into_its_own_model_alone() {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/llm/text-v1.kv");
    let (text, own) = (&text()[..6], model(json!({}), WeightType::F32, 1));
    let restore = |model, options| {
        let mut session = Session::new(model, &options)?;
        assert_eq!(session.restore(SavedText::open(&path)?, text)?, 5);
        session.feed(&text[5..]).map(<[f32]>::to_vec)
    };
    let expected = Session::new(&own, &options()).unwrap().feed(text).unwrap().to_vec();
    assert_close(&restore(&own, options()).unwrap(), &expected);

    assert_refused(restore(&own, options().kv_format(KvFormat::Int8)), &["KV format f32", "int8"]);
    let others = [
        (model(json!({}), WeightType::Stored, 1), "f32 weights"),
        (model(json!({}), WeightType::F32, 2), "another model"),
        (model(json!({ "rope_theta": 500.0 }), WeightType::F32, 1), "another model"),
    ];
    others.iter().for_each(|(model, words)| assert_refused(restore(model, options()), &[words]));
}

#[test]
fn a_text_of_a_later_version_is_refused() {
    let frozen = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/llm/text-v1.kv");
    let (device, saved) = (Device::cpu().unwrap(), SavedKv::open(frozen).unwrap());
    let mut cache = KvCache::new(&device, &saved.options(), 4).unwrap();
    let sequences = cache.restore(&device, &saved).unwrap();
    let mut metadata = saved.metadata().to_vec();
    metadata[b"onchip text\n".len()] = 2;
    let folder = tempfile::tempdir().unwrap();
    let later = folder.path().join("later.kv");
    cache.save(&device, &sequences, &later, &SaveOptions::new().metadata(&metadata)).unwrap();
    assert_refused(SavedText::open(&later), &["version 2", "update onchip"]);
}
