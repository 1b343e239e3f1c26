//! A model's `config.json`. An absent key has the value that transformers gives it.

mod keys;
mod positions;
mod unsupported;

use std::path::Path;

use onchip::{DType, Rope};

use crate::error::{Result, ensure, error};
use crate::files::{self, Object};
use keys::{Keys, missing};

/// These keep every product of sizes far from overflow.
const MOST_LAYERS: usize = 1024;
const MOST_HEADS: usize = 1024;
const MOST_HEAD_DIM: usize = 512;
const MOST_WIDTH: usize = 1 << 22;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Family {
    Llama,
    Mistral,
    Qwen2,
    Qwen3,
}

/// The shape and mathematics of a Llama, Mistral, Qwen2 or Qwen3 model.
#[derive(Clone, Debug)]
pub struct Config {
    model_type: String,
    pub(crate) vocabulary: usize,
    pub(crate) hidden: usize,
    pub(crate) intermediate: usize,
    pub(crate) heads: usize,
    pub(crate) kv_heads: usize,
    pub(crate) head_dim: usize,
    pub(crate) eps: f32,
    pub(crate) rope: Rope,
    /// One for each layer: how many keys a query sees, its own included.
    pub(crate) windows: Vec<Option<usize>>,
    pub(crate) qkv_bias: bool,
    pub(crate) output_bias: bool,
    pub(crate) mlp_bias: bool,
    /// Whether each head of the queries and keys is normalised.
    pub(crate) head_norms: bool,
    pub(crate) tied_embeddings: bool,
    /// The type that it says the weights have. A checkpoint's own header counts for more.
    pub(crate) dtype: Option<DType>,
    context: usize,
    end_tokens: Vec<u32>,
    unknown_keys: Vec<String>,
}

impl Config {
    /// Reads a `config.json`, or a folder that has one. From a folder it also takes the end tokens of
    /// `generation_config.json`.
    ///
    /// Another architecture, or a key that is known to change the mathematics, is refused by name.
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        if !path.is_dir() {
            let object = files::read_object(path)?;
            return Self::from_object(object).map_err(|error| error.about(path.display()));
        }
        let (file, generation) = (path.join(files::CONFIG), path.join(files::GENERATION_CONFIG));
        let mut config = Self::from_object(files::read_object(&file)?)
            .map_err(|error| error.about(file.display()))?;
        let ends = Keys(files::read_optional_object(&generation)?).token_ids("eos_token_id");
        let ends = ends.map_err(|error| error.about(generation.display()))?;
        if !ends.is_empty() {
            config.end_tokens = ends;
        }
        Ok(config)
    }

    /// As [`read`](Self::read), from the text of a `config.json`.
    pub fn from_json(text: &str) -> Result<Self> {
        Self::from_object(files::parse_object(text)?)
    }

    /// `llama`, `mistral`, `qwen2` or `qwen3`.
    pub fn model_type(&self) -> &str {
        &self.model_type
    }

    /// How many logits each token gets.
    pub fn vocabulary(&self) -> usize {
        self.vocabulary
    }

    /// How many layers it has.
    pub fn layers(&self) -> usize {
        self.windows.len()
    }

    /// The most tokens that it can read.
    pub fn context(&self) -> usize {
        self.context
    }

    /// The tokens with which it ends a text.
    pub fn end_tokens(&self) -> &[u32] {
        &self.end_tokens
    }

    /// The keys that were not understood, and so have no effect. Show them to the user.
    pub fn unknown_keys(&self) -> &[String] {
        &self.unknown_keys
    }

    /// How many weights its matrices have, with tied embeddings counted once.
    pub fn parameters(&self) -> u64 {
        let attention = 2 * (self.heads + self.kv_heads) * self.head_dim;
        let layers = self.layers() as u64 * (attention + 3 * self.intermediate) as u64;
        let tables = if self.tied_embeddings { 1 } else { 2 };
        (layers + tables * self.vocabulary as u64) * self.hidden as u64
    }

    fn from_object(object: Object) -> Result<Self> {
        let mut keys = Keys(object);
        let (family, model_type) = family(&mut keys)?;
        let activation = keys.text("hidden_act")?.unwrap_or("silu".into());
        ensure!(
            matches!(&*activation, "silu" | "swish"),
            Unsupported,
            "hidden_act {activation:?} is not supported; use a model with silu"
        );
        let hidden = keys.size("hidden_size", MOST_WIDTH)?;
        let [heads, kv_heads, head_dim] = heads(&mut keys, family, hidden)?;
        let layers = keys.size("num_hidden_layers", MOST_LAYERS)?;
        let (rope, context) = positions::rope(&mut keys, family, head_dim)?;
        let attention_bias = family != Family::Mistral && keys.flag("attention_bias")?;
        let (old_dtype, dtype) = (keys.text("torch_dtype")?, keys.text("dtype")?);
        Ok(Self {
            vocabulary: keys.size("vocab_size", MOST_WIDTH)?,
            hidden,
            intermediate: keys.size("intermediate_size", MOST_WIDTH)?,
            heads,
            kv_heads,
            head_dim,
            eps: keys.positive("rms_norm_eps")?.unwrap_or(1e-6) as f32,
            rope,
            windows: positions::windows(&mut keys, family, layers, context)?,
            qkv_bias: attention_bias || family == Family::Qwen2,
            output_bias: attention_bias && family != Family::Qwen2,
            mlp_bias: family == Family::Llama && keys.flag("mlp_bias")?,
            head_norms: family == Family::Qwen3,
            tied_embeddings: keys.flag("tie_word_embeddings")?,
            dtype: dtype.or(old_dtype).and_then(|name| name.parse().ok()),
            context,
            end_tokens: keys.token_ids("eos_token_id")?,
            unknown_keys: unsupported::check(keys, &model_type)?,
            model_type,
        })
    }
}

fn family(keys: &mut Keys) -> Result<(Family, String)> {
    let classes = keys.read("architectures", "a list of names", |value| {
        value.as_array()?.iter().map(|name| name.as_str().map(String::from)).collect()
    })?;
    let classes: Vec<String> = classes.unwrap_or_default();
    let model_type = keys.text("model_type")?.ok_or_else(|| missing("model_type"))?;
    let family = match &*model_type {
        "llama" => Family::Llama,
        "mistral" => Family::Mistral,
        "qwen2" => Family::Qwen2,
        "qwen3" => Family::Qwen3,
        _ => {
            let class = classes.first().map(|class| format!(" ({class})")).unwrap_or_default();
            return Err(error!(
                Unsupported,
                "model_type {model_type:?}{class} is not supported; use a llama, mistral, qwen2 or qwen3 model"
            ));
        }
    };
    let expected = format!("{family:?}ForCausalLM");
    match classes.iter().find(|class| !class.eq_ignore_ascii_case(&expected)) {
        Some(class) => {
            Err(error!(Unsupported, "the architecture {class} is not supported; use a {expected}"))
        }
        None => Ok((family, model_type)),
    }
}

/// The query heads, the KV heads and their size.
fn heads(keys: &mut Keys, family: Family, hidden: usize) -> Result<[usize; 3]> {
    let heads = keys.size("num_attention_heads", MOST_HEADS)?;
    let usual_kv_heads = match family {
        _ if keys.has("num_key_value_heads") => heads,
        Family::Llama => heads,
        Family::Mistral => 8,
        Family::Qwen2 | Family::Qwen3 => 32,
    };
    let kv_heads = keys.count("num_key_value_heads", 1, MOST_HEADS)?.unwrap_or(usual_kv_heads);
    ensure!(
        heads.is_multiple_of(kv_heads),
        InvalidInput,
        "num_key_value_heads is {kv_heads}; give a divisor of num_attention_heads, which is {heads}"
    );
    let usual_size = if family == Family::Qwen3 { 128 } else { hidden / heads };
    let head_dim = keys.count("head_dim", 1, MOST_HEAD_DIM)?.unwrap_or(usual_size);
    ensure!(
        (2..=MOST_HEAD_DIM).contains(&head_dim) && head_dim.is_multiple_of(2),
        InvalidInput,
        "head_dim is {head_dim}; give an even number from 2 to {MOST_HEAD_DIM}"
    );
    Ok([heads, kv_heads, head_dim])
}
