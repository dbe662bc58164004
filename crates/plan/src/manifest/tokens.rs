//! Counts tokens with a Hugging Face tokenizer that is already on this machine.

use std::env::var_os;
use std::fs;
use std::path::{Path, PathBuf};

use tokenizers::{EncodeOptions, Token, Tokenizer};

const FILE: &str = "tokenizer.json";
const TO_CONVERT: &str = "transformers writes one: \
    AutoTokenizer.from_pretrained(NAME).save_pretrained(FOLDER)";

#[derive(Debug, thiserror::Error)]
pub enum TokenizerError {
    #[error(
        "the tokenizer {0} is not a file, a folder or a model in the Hugging Face cache: \
         fetch it with hf download {0} {FILE}"
    )]
    Missing(String),
    #[error("the folder {0} has no {FILE}. {TO_CONVERT}")]
    NotInFolder(String),
    #[error("{0} is not a Hugging Face {FILE} ({1}). {TO_CONVERT}")]
    Invalid(String, String),
}

pub struct TokenCounter {
    tokenizer: Tokenizer,
    options: EncodeOptions,
}

impl TokenCounter {
    /// `name` is a tokenizer.json, a folder with one, or a model in the hub's cache.
    pub fn load(name: &Path) -> Result<Self, TokenizerError> {
        let shown = || name.display().to_string();
        let path = match name {
            _ if name.join(FILE).is_file() => name.join(FILE),
            _ if name.is_dir() => return Err(TokenizerError::NotInFolder(shown())),
            _ if name.exists() => name.into(),
            _ => name.to_str().and_then(cached).ok_or_else(|| TokenizerError::Missing(shown()))?,
        };
        let tokenizer = tokenizers::from_file(&path).map_err(|error| {
            TokenizerError::Invalid(path.display().to_string(), error.to_string())
        })?;
        // A file may ask for both, and transformers applies neither unless it is told to.
        let options = EncodeOptions::no_specials().without_padding().without_truncation();
        Ok(Self { tokenizer, options })
    }

    /// The tokens that are put around a text, such as the one that ends it.
    pub(crate) fn specials(&self) -> u32 {
        self.tokenizer.get_post_processor().single().n_special() as u32
    }

    /// Without the special tokens.
    pub(super) fn count(&self, text: &str, scratch: &mut Vec<Token>) -> Result<usize, String> {
        scratch.clear();
        let encoded = self.tokenizer.encode_into(text, &self.options, scratch);
        encoded.map(|()| scratch.len()).map_err(|error| format!("cannot be tokenized: {error}"))
    }
}

fn hub_cache() -> Option<PathBuf> {
    let under = |variable, rest| var_os(variable).map(|folder| Path::new(&folder).join(rest));
    under("HF_HUB_CACHE", "")
        .or_else(|| under("HUGGINGFACE_HUB_CACHE", ""))
        .or_else(|| under("HF_HOME", "hub"))
        .or_else(|| under("XDG_CACHE_HOME", "huggingface/hub"))
        .or_else(|| Some(std::env::home_dir()?.join(".cache/huggingface/hub")))
}

/// A name such as gpt2 also finds openai-community/gpt2, if no other owner's is there.
fn cached(name: &str) -> Option<PathBuf> {
    let in_model = |model: PathBuf| {
        let commit = fs::read_to_string(model.join("refs/main")).ok()?;
        Some(model.join("snapshots").join(commit.trim()).join(FILE)).filter(|file| file.is_file())
    };
    let (cache, ending) = (hub_cache()?, format!("--{}", name.replace('/', "--")));
    in_model(cache.join(format!("models{ending}"))).or_else(|| {
        let models = fs::read_dir(&cache).ok()?.flatten().map(|entry| entry.path());
        let named = models.filter(|model| model.to_string_lossy().ends_with(&ending));
        let mut files = named.filter_map(in_model);
        files.next().filter(|_| files.next().is_none())
    })
}
