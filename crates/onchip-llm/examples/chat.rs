//! Answers one question: `cargo run --release -p onchip-llm --example chat -- FOLDER "Why is the sky blue?"`.

use std::io::Write;

use onchip::Device;
use onchip_llm::{
    ChatTemplate, Message, Model, Sampler, Session, SessionOptions, TextStream, Tokenizer,
};

const MOST_NEW_TOKENS: usize = 256;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [folder, question] = &arguments[..] else {
        return Err("give a model's folder and a question".into());
    };

    let model = Model::load(&Device::auto()?, folder, "int8".parse()?)?;
    let tokenizer = Tokenizer::load(folder)?;
    let template = ChatTemplate::load(folder)?.ok_or("the model has no chat template")?;
    let mut tokens = tokenizer.encode_chat(&template, &[Message::new("user", question)])?;

    let mut session = Session::new(&model, &SessionOptions::new(tokens.len() + MOST_NEW_TOKENS))?;
    let mut sampler = Sampler::new(0.7, 1)?.top_p(0.9)?;
    let mut text = TextStream::new(&tokenizer, &[]);
    for _ in 0..MOST_NEW_TOKENS {
        let token = sampler.sample(session.feed(&tokens)?)?;
        if model.config().end_tokens().contains(&token) {
            break;
        }
        print!("{}", text.push(token)?);
        std::io::stdout().flush()?;
        tokens = vec![token];
    }
    println!("{}", text.finish()?);
    Ok(())
}
