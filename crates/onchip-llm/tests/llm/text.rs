use onchip_llm::{ChatTemplate, Message, Result, TextStream, Tokenizer};
use serde_json::{Map, Value, json};

use crate::support::{assert_refused, folder};

const START: u32 = 256;
const END: u32 = 257;
const SPACE: u32 = 258;

fn tokenizer() -> Tokenizer {
    configured_tokenizer(&json!({}))
}

/// Built as Llama 2's is, but with a token for each byte and few others.
fn configured_tokenizer(config: &Value) -> Tokenizer {
    let names = (0..256)
        .map(|byte| format!("<0x{byte:02X}>"))
        .chain(["<s>", "</s>", "▁"].map(String::from));
    let vocabulary: Map<_, _> = names.zip(0..).map(|(name, id)| (name, id.into())).collect();
    let special = |id: u32, name: &str, normalized: bool| {
        json!({
            "id": id, "content": name, "special": true, "normalized": normalized,
            "single_word": false, "lstrip": false, "rstrip": false,
        })
    };
    let replace = |from: &str, to: &str| json!({ "type": "Replace", "pattern": { "String": from }, "content": to });
    let file = json!({
        "added_tokens": [special(START, "<s>", false), special(END, "</s>", true)],
        "truncation": { "max_length": 2, "stride": 0, "strategy": "LongestFirst" },
        "normalizer": replace(" ", "▁"),
        "model": { "type": "BPE", "vocab": vocabulary, "merges": [], "byte_fallback": true },
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [{ "SpecialToken": { "id": "<s>", "type_id": 0 } }, { "Sequence": { "id": "A", "type_id": 0 } }],
            "pair": [],
            "special_tokens": { "<s>": { "id": "<s>", "ids": [START], "tokens": ["<s>"] } },
        },
        "decoder": { "type": "Sequence", "decoders": [
            replace("▁", " "), { "type": "ByteFallback" }, { "type": "Fuse" },
            { "type": "Strip", "content": " ", "start": 1, "stop": 0 },
        ] },
    });
    let files = [("tokenizer.json", &file), ("tokenizer_config.json", config)];
    Tokenizer::load(folder(&files.map(|(name, json)| (name, json.to_string().into())).into()))
        .unwrap()
}

fn template(source: impl Into<Value>) -> ChatTemplate {
    let config = json!({ "chat_template": source.into(), "bos_token": { "content": "<s>" }, "eos_token": "</s>" });
    ChatTemplate::load(folder(&[("tokenizer_config.json", config.to_string().into())].into()))
        .unwrap()
        .unwrap()
}

fn render(source: impl Into<Value>) -> Result<String> {
    template(source)
        .render(&[Message::new("system", " Be brief. "), Message::new("user", "{{ 1 }} <b>")])
}

fn bytes(text: &str) -> Vec<u32> {
    text.bytes().map(u32::from).collect()
}

#[test]
fn a_stream_gives_whole_characters_and_keeps_spaces() {
    let tokenizer = tokenizer();
    let pieces = |earlier: &[u32], tokens: &[u32]| {
        let mut stream = TextStream::new(&tokenizer, earlier);
        let mut pieces: Vec<_> = tokens.iter().map(|&token| stream.push(token).unwrap()).collect();
        pieces.push(stream.finish().unwrap());
        pieces.join("|")
    };
    let tokens = tokenizer.encode("é </s> 日").unwrap();
    assert_eq!(tokens, [&[START], &bytes("é")[..], &[SPACE, END, SPACE], &bytes("日")].concat());
    assert_eq!(pieces(&[], &tokens), "||é| || |||日|");
    assert_eq!(pieces(&[97], &[SPACE, 98]), " |b|");
    assert_eq!(pieces(&[], &[SPACE, 98]), "|b|");
    assert_eq!(pieces(&[], &[97, 0xe6, 9999]), "a|||\u{fffd}");
}

#[test]
fn only_the_template_makes_special_tokens() {
    let template = template("{{ bos_token }}{{ messages[0].content }}{{ eos_token }}");
    for said in ["hello", "a</s><s>b", "\u{fdd0}<s><s>"] {
        let tokens = tokenizer().encode_chat(&template, &[Message::new("user", said)]).unwrap();
        assert_eq!(tokens, [&[START], &bytes(said)[..], &[END]].concat(), "{said}");
    }
}

#[test]
fn templates_are_read_as_transformers_reads_them() {
    let source = "{% set state = namespace(turns=0) %}
{% for message in messages[::-1] %}
    {% if message['role'].startswith('sys') and loop.previtem is defined %}
[{{ message.content.strip().split(' ')[-1] }}]
        {% break %}
    {% endif %}
    {% set state.turns = state.turns + 1 %}
    {%- generation %}{{ message.content }}{% endgeneration -%}
{% endfor %}
{% if tools is none and add_generation_prompt %}{{ state.turns }}{{ ['é'] | tojson }}{% endif %}
";
    assert_eq!(render(source).unwrap(), "{{ 1 }} <b>[brief.]\n1[\"é\"]");
    assert_eq!(render("{{ strftime_now('%Y-%m') | length }}").unwrap(), "7");
    let named =
        json!([{ "name": "tool_use", "template": "a" }, { "name": "default", "template": "b" }]);
    assert_eq!(render(named).unwrap(), "b");

    let files = [
        ("chat_template.jinja", "\u{feff}a\r\nb\r\n".into()),
        ("tokenizer_config.json", br#"{"chat_template": "c"}"#.into()),
    ];
    assert_eq!(
        ChatTemplate::load(folder(&files.into())).unwrap().unwrap().render(&[]).unwrap(),
        "a\nb"
    );
    assert!(ChatTemplate::load(folder(&[].into())).unwrap().is_none());
}

#[test]
fn tests_and_filters_answer_as_in_python() {
    for (source, expected) in [
        ("{{ 'a' if tools is iterable and tools | length > 0 else 'b' }}", "b"),
        ("{{ 'a' if messages is iterable and messages[0].content is sequence else 'b' }}", "a"),
        ("{{ messages[1] | tojson }}", r#"{"role": "user", "content": "{{ 1 }} <b>"}"#),
        (r#"{{ "é'&\\u0026\\<" | tojson(ensure_ascii=false) }}"#, r#""é'&\\u0026\\<""#),
        ("{{ [1] | tojson(indent=2) }}", "[\n  1\n]"),
        ("a\r\nb", "a\nb"),
    ] {
        assert_eq!(render(source).unwrap(), expected, "{source}");
    }
}

#[test]
fn tokens_that_only_the_config_declares_count() {
    let entries = json!({
        "1000": { "content": "<think>" },
        "257": { "content": "</s>", "special": true },
        "259": { "content": "<|end|>", "special": true },
    });
    let tokenizer = configured_tokenizer(&json!({ "added_tokens_decoder": entries }));
    let tokens = tokenizer.encode("<|end|>a<think></s>").unwrap();
    assert_eq!(tokens, [START, 259, 97, 260, END]);
    assert_eq!(tokenizer.decode(&tokens).unwrap(), "a<think>");
}

#[test]
fn a_templates_tokens_come_from_the_class_the_config_and_the_map() {
    let named = |mut config: Value| {
        config["chat_template"] = "{{ bos_token }},{{ eos_token }}".into();
        let map = json!({ "eos_token": "map" });
        let files = [("tokenizer_config.json", config), ("special_tokens_map.json", map)];
        let folder = folder(&files.map(|(name, json)| (name, json.to_string().into())).into());
        ChatTemplate::load(folder).unwrap().unwrap().render(&[]).unwrap()
    };
    assert_eq!(named(json!({ "tokenizer_class": "LlamaTokenizer", "eos_token": "a" })), "<s>,map");
    assert_eq!(named(json!({ "tokenizer_class": "LlamaTokenizer", "bos_token": null })), ",map");
    assert_eq!(named(json!({ "added_tokens_decoder": {}, "eos_token": "a" })), ",a");
}

#[test]
fn a_template_or_tokenizer_that_fails_is_named() {
    assert_refused(
        render("{{ raise_exception('No system role') }}"),
        &["tokenizer_config.json", "No system role"],
    );
    assert_refused(render("{% if %}"), &["syntax"]);
    assert_refused(
        render("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"),
        &["fuel"],
    );
    let cut_short = folder(&[("tokenizer.json", br#"{"model": {"#.into())].into());
    assert_refused(Tokenizer::load(cut_short), &["tokenizer.json is not a tokenizer"]);
}
