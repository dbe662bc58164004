//! The cards that this process sees. crates/watch/src/rehearsal.rs describes them in a file.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::LazyLock;
use std::{env, fs};

/// The driver's version is as high as it goes, so that no runtime finds it too old.
pub const DRIVER_VERSION: i32 = 13_990;

#[derive(Default)]
pub struct Card {
    /// Where the files that all of the job's processes share are.
    pub folder: PathBuf,
    pub name: String,
    pub count: usize,
    /// What the card says that it has.
    pub memory: u64,
    /// What it hands out. That is far more when the job's whole need is being measured.
    pub limit: u64,
    pub major: i32,
    pub minor: i32,
    pub multiprocessors: i32,
    /// Memory that a real card would lose to each context, library and NCCL communicator.
    pub context: u64,
    pub library: u64,
    pub communicator: u64,
}

/// With no description there are no cards.
pub static CARD: LazyLock<Card> = LazyLock::new(|| read().unwrap_or_default());

fn read() -> Option<Card> {
    let folder = PathBuf::from(env::var_os("OOMLESS_NULLGPU")?);
    let text = fs::read_to_string(folder.join("card")).ok()?;
    let fields: BTreeMap<_, _> = text.lines().filter_map(|line| line.split_once('=')).collect();
    let number = |name| fields.get(name)?.parse::<u64>().ok();
    Some(Card {
        name: fields.get("name")?.to_string(),
        count: number("count")? as usize,
        memory: number("memory")?,
        limit: number("limit")?,
        major: number("major")? as i32,
        minor: number("minor")? as i32,
        multiprocessors: number("multiprocessors")? as i32,
        context: number("context")?,
        library: number("library")?,
        communicator: number("communicator")?,
        folder,
    })
}

/// The indices in CUDA_VISIBLE_DEVICES, up to the first entry that is none.
pub fn chosen() -> Option<Vec<usize>> {
    let list = env::var("CUDA_VISIBLE_DEVICES").ok()?;
    Some(list.split(',').map_while(|index| index.trim().parse().ok()).collect())
}

/// A script that picks card 3 of its author's machine still gets a card here.
static VISIBLE: LazyLock<Vec<usize>> = LazyLock::new(|| match chosen() {
    Some(chosen) => chosen.iter().take(CARD.count).map(|index| index % CARD.count).collect(),
    None => (0..CARD.count).collect(),
});

pub fn visible_count() -> i32 {
    VISIBLE.len() as i32
}

/// One of the machine's cards, by its index among all of them.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Device(pub usize);

thread_local! {
    /// The ordinal of this thread's device, as the process counts them.
    pub static CURRENT: Cell<i32> = const { Cell::new(0) };
}

impl Device {
    pub fn at(ordinal: i32) -> Option<Self> {
        VISIBLE.get(usize::try_from(ordinal).ok()?).copied().map(Self)
    }

    pub fn current() -> Option<Self> {
        Self::at(CURRENT.get())
    }

    pub fn ordinal(self) -> i32 {
        VISIBLE.iter().position(|&index| index == self.0).unwrap_or_default() as i32
    }

    pub fn bus_id(self) -> String {
        format!("0000:{:02X}:00.0", self.0)
    }

    pub fn uuid(self) -> [u8; 16] {
        (self.0 as u128 + 1).to_be_bytes()
    }
}
