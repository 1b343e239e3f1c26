use onchip::Device;
use onchip_llm::{Config, Model, Session, SessionOptions, WeightType};
use serde_json::json;

use crate::support::*;

fn model() -> Model {
    let config = Config::from_json(&config(json!({ "model_type": "qwen3", "head_dim": 16 })));
    Model::random(&Device::cpu().unwrap(), config.unwrap(), WeightType::F32).unwrap()
}

fn text() -> Vec<u32> {
    (0..270).map(|index| index * index % VOCABULARY as u32).collect()
}

#[test]
fn chunks_and_single_tokens_give_the_same_logits_and_scores() {
    let (model, text) = (model(), text());
    let mut session = Session::new(&model, &SessionOptions::new(270)).unwrap();
    let stepped: Vec<_> =
        text.iter().map(|&token| session.feed(&[token]).unwrap().to_vec()).collect();
    let score = |(logits, &next): (&Vec<f32>, &u32)| {
        logits[next as usize] - logits.iter().map(|logit| logit.exp()).sum::<f32>().ln()
    };
    let scores: Vec<_> = stepped.iter().zip(&text[1..]).map(score).collect();

    for chunk in [1, 64, 100, 269, 512] {
        let mut session = Session::new(&model, &SessionOptions::new(270).chunk(chunk)).unwrap();
        assert_close(session.feed(&text).unwrap(), &stepped[269]);
        session.truncate(200).unwrap();
        assert_close(session.feed(&text[200..203]).unwrap(), &stepped[202]);
        session.truncate(0).unwrap();
        let got: Vec<_> =
            session.score(&text).unwrap().into_iter().map(|score| score as f32).collect();
        assert_close(&got, &scores);
    }
}

#[test]
fn a_refused_call_leaves_the_text_as_it_was() {
    let model = model();
    assert_refused(Session::new(&model, &SessionOptions::new(301)), &["301", "context", "300"]);
    assert_refused(Session::new(&model, &SessionOptions::new(4).chunk(0)), &["chunk"]);
    let mut session = Session::new(&model, &SessionOptions::new(4).chunk(1)).unwrap();
    let expected = session.feed(&[1, 2, 3]).unwrap().to_vec();
    session.truncate(2).unwrap();
    assert_refused(session.feed(&[]), &["no tokens"]);
    assert_refused(session.feed(&[1, 50]), &["no token 50"]);
    assert_refused(session.score(&[1, 2, 3]), &["room for 2"]);
    assert!(session.truncate(3).is_err());
    assert_eq!(session.feed(&[3]).unwrap(), expected);
}

#[test]
fn weights_that_hold_nan_are_reported() {
    let mut tensors = tensors();
    tensors.get_mut("model.norm.weight").unwrap().bytes[..2].fill(0xff);
    let folder = folder(&model_files(json!({}), &tensors));
    let model = load(&folder, WeightType::Stored).unwrap();
    let mut session = Session::new(&model, &SessionOptions::new(4)).unwrap();
    assert_refused(session.score(&[1, 2, 3]), &["not finite"]);
    assert_eq!(session.length(), 0);
}
