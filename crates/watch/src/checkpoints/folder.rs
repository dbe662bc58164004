//! Whether a checkpoint of several files has all of them, by what each library writes last.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::{Duration, SystemTime};

use regex::Regex;
use serde_json::Value;

use super::name::{compile, is_temporary, of};
use super::{State, file};

const DEEPEST: usize = 6;
/// Files that were written this close together are of one save, whatever their order.
const SAME_SAVE: Duration = Duration::from_secs(2);

static SHARD: LazyLock<Regex> = LazyLock::new(|| compile(r"^(.+)-\d{5}-of-\d{5}(\.\w+)$"));
static TRAINER_FOLDER: LazyLock<Regex> = LazyLock::new(|| compile(r"^checkpoint-\d+$"));
/// All that a Trainer writes before `training_args.bin`.
static PRETRAINED: LazyLock<Regex> = LazyLock::new(|| {
    compile(
        r"^((adapter_|pytorch_)?model\b.*|.*config\.json|.*token.*|vocab.*|.*\.(md|txt|jinja))$",
    )
});
static DISTRIBUTED_SHARD: LazyLock<regex::bytes::Regex> = LazyLock::new(|| {
    regex::bytes::Regex::new(r"__[0-9]+_[0-9]+\.distcp").expect("the pattern is a constant")
});

/// The files under a folder, by their path from it, with when each was written.
pub(super) type Files = BTreeMap<PathBuf, SystemTime>;
/// What is missing, if anything.
type Check = Result<(), String>;

pub(super) fn list(root: &Path) -> Files {
    let (mut files, mut folders) = (Files::new(), vec![PathBuf::new()]);
    while let Some(folder) = folders.pop() {
        for entry in fs::read_dir(root.join(&folder)).into_iter().flatten().flatten() {
            let (path, Ok(metadata)) = (folder.join(entry.file_name()), fs::metadata(entry.path()))
            else {
                continue;
            };
            if metadata.is_file() {
                files.insert(path, metadata.modified().unwrap_or(SystemTime::UNIX_EPOCH));
            } else if metadata.is_dir() && path.iter().count() < DEEPEST {
                folders.push(path);
            }
        }
    }
    files
}

/// A file that is an index or a shard stands for the whole set.
pub(super) fn inspect_file(path: &Path) -> State {
    let index = match SHARD.captures(&of(path)) {
        Some(name) => path.with_file_name(format!("{}{}.index.json", &name[1], &name[2])),
        None if of(path).ends_with(".index.json") => path.into(),
        None => return file::inspect(path),
    };
    let whole = |name: &str| match file::inspect(&path.with_file_name(name)) {
        State::Cut(_) => Err(format!("its shard {name} is missing or cut off")),
        _ => Ok(()),
    };
    let Some(index) = json(&index) else {
        return State::Cut(format!("{} is missing or cut off", of(&index)));
    };
    let shards = index["weight_map"].as_object().into_iter().flat_map(|map| map.values());
    let mut shards: Vec<_> = shards.filter_map(Value::as_str).collect();
    shards.sort_unstable();
    shards.dedup();
    shards.into_iter().try_for_each(whole).map_or_else(State::Cut, |()| State::Whole)
}

pub(super) fn inspect(root: &Path) -> State {
    // LeRobot is given this part of its checkpoint, and reads the rest from beside it.
    let root = root.parent().filter(|_| of(root) == "pretrained_model").unwrap_or(root);
    let (temporary, files): (Files, Files) =
        list(root).into_iter().partition(|(path, _)| is_temporary(path));
    // A later save into the same folder leaves the temporary files of the one that was killed.
    let newest = files.values().max();
    if let Some((path, _)) = temporary.iter().find(|(_, time)| Some(*time) >= newest) {
        return State::Cut(format!("{} was still being written", path.display()));
    }
    if files.is_empty() {
        return State::Cut("it is empty".into());
    }
    if files.keys().all(|path| of(path).ends_with("config.json")) {
        return State::Cut("it has a configuration and no weights".into());
    }
    let mut state = State::Unknown;
    // An index answers for its shards, so they need not each answer for all the others.
    let is_indexed = files.keys().any(|path| of(path).ends_with(".index.json"));
    for path in files.keys() {
        let inspect =
            if is_indexed && SHARD.is_match(&of(path)) { file::inspect } else { inspect_file };
        match inspect(&root.join(path)) {
            State::Cut(why) => return State::Cut(format!("{}: {why}", path.display())),
            State::Whole => state = State::Whole,
            State::Unknown => {}
        }
    }
    let folder = Folder { root, files };
    let checks = [Folder::trainer, Folder::accelerate, Folder::lerobot, Folder::distributed];
    checks.iter().try_for_each(|check| check(&folder)).map_or_else(State::Cut, |()| state)
}

/// Named as a Trainer's, with nothing but the model. A script's own `save_pretrained` looks so too.
pub(super) fn is_bare_model(root: &Path, files: &[PathBuf]) -> bool {
    let is_of_the_model = |file: &PathBuf| {
        PRETRAINED.is_match(&file.to_string_lossy())
            && file.extension().is_some_and(|end| end != "pt" && end != "pth")
    };
    root.is_dir() && TRAINER_FOLDER.is_match(&of(root)) && files.iter().all(is_of_the_model)
}

fn json(path: &Path) -> Option<Value> {
    serde_json::from_slice(&fs::read(path).ok()?).ok()
}

struct Folder<'a> {
    root: &'a Path,
    files: Files,
}

impl Folder<'_> {
    /// A file, or a folder with something in it.
    fn has(&self, path: impl AsRef<Path>) -> bool {
        self.files.keys().any(|file| file.starts_with(&path))
    }

    fn named(&self, is_it: impl Fn(&str) -> bool) -> impl Iterator<Item = &PathBuf> {
        self.files.keys().filter(move |path| is_it(&of(path)))
    }

    fn needs(&self, path: impl AsRef<Path>) -> Check {
        self.has(&path).then_some(()).ok_or_else(|| format!("it lacks {}", path.as_ref().display()))
    }

    /// A save over an earlier one has every file from the start, so only times show how far it got.
    fn needs_after(&self, last: impl AsRef<Path>, first: &Path) -> Check {
        let last = last.as_ref();
        self.needs(last)?;
        match self.files.get(first).zip(self.files.get(last)) {
            Some((first, time)) if *first > *time + SAME_SAVE => {
                Err(format!("its {} is from an earlier save", last.display()))
            }
            _ => Ok(()),
        }
    }

    /// The model, `training_args.bin`, the optimizer, the generators and last `trainer_state.json`.
    fn trainer(&self) -> Check {
        if !self.has("training_args.bin") {
            return Ok(());
        }
        self.needs("trainer_state.json")?;
        self.named(|name| name.ends_with(".safetensors") || name.ends_with(".bin"))
            .try_for_each(|model| self.needs_after("trainer_state.json", model))
    }

    /// `save_state` writes the generators last.
    fn accelerate(&self) -> Check {
        match self.has("optimizer.bin") && !self.has("trainer_state.json") {
            true => self.needs_after("random_states_0.pkl", "optimizer.bin".as_ref()),
            false => Ok(()),
        }
    }

    /// The policy, and then the step, the generators, the scheduler, the optimizer and the averages.
    fn lerobot(&self) -> Check {
        if !self.has("pretrained_model") {
            return Ok(());
        }
        let (config, state) = (Path::new("pretrained_model/train_config.json"), "training_state");
        let in_state = |name| Path::new(state).join(name);
        self.needs(config)?;
        self.needs_after(in_state("training_step.json"), config)?;
        self.needs(in_state("rng_state.safetensors"))?;
        if json(&self.root.join(config)).is_some_and(|config| config["scheduler"].is_object()) {
            self.needs(in_state("scheduler_state.json"))?;
        }
        // A policy with several optimizers has a folder for each.
        let mut optimizers = self.named(|name| name == "optimizer_state.safetensors").peekable();
        if optimizers.peek().is_none() && !self.has(in_state("optimizer_0")) {
            self.needs(in_state("optimizer_state.safetensors"))?;
        }
        optimizers.try_for_each(|path| {
            let step = in_state("training_step.json");
            self.needs_after(path.with_file_name("optimizer_param_groups.json"), &step)
        })?;
        match self.has("pretrained_model_ema") && !self.has(in_state("ema_state")) {
            true => self.needs(in_state("ema_state.safetensors")),
            false => Ok(()),
        }
    }

    /// Every rank's shards, and then `.metadata`, which names them. Lightning adds `meta.pt`.
    fn distributed(&self) -> Check {
        for shard in self.named(|name| name.ends_with(".distcp")) {
            // Ranks that save without collectives each write metadata of their own.
            let rank = of(shard).trim_start_matches('_').split('_').next().map(str::to_owned);
            let own = shard.with_file_name(format!("__{}.metadata", rank.unwrap_or_default()));
            let has_own = self.files.contains_key(&own);
            self.needs_after(if has_own { own } else { shard.with_file_name(".metadata") }, shard)?;
            if of(self.root).ends_with(".ckpt") {
                self.needs_after("meta.pt", shard)?;
            }
        }
        self.named(|name| name.ends_with(".metadata")).try_for_each(|path| {
            let metadata = fs::read(self.root.join(path)).unwrap_or_default();
            DISTRIBUTED_SHARD.find_iter(&metadata).try_for_each(|name| {
                let shard = path.with_file_name(&*String::from_utf8_lossy(name.as_bytes()));
                if self.files.contains_key(&shard) { Ok(()) } else { self.needs(shard) }
            })
        })
    }
}
