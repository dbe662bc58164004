//! Who holds how much of each card. All of the job's processes share it, as they would the cards.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::process;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{LazyLock, Mutex};

use crate::c::{self, lock};
use crate::card::{CARD, Device};

const MOST_CARDS: usize = 64;
const MOST_PROCESSES_ON_A_CARD: usize = 127;

#[repr(C)]
struct Account {
    pid: AtomicU64,
    held: AtomicU64,
}

#[repr(C)]
struct Page {
    /// The most that all processes together have held.
    peak: AtomicU64,
    accounts: [Account; MOST_PROCESSES_ON_A_CARD],
}

static PAGES: LazyLock<&[Page]> = LazyLock::new(|| open().unwrap_or_default());

fn open() -> Option<&'static [Page]> {
    let mut options = File::options();
    let file = options.read(true).write(true).create(true).open(CARD.folder.join("ledger")).ok()?;
    let length = size_of::<[Page; MOST_CARDS]>();
    file.set_len(length as u64).ok()?;
    let at = c::map_shared(file.as_raw_fd(), length)?;
    // SAFETY: the mapping is that long and is never unmapped. Any bytes are valid atomics.
    Some(unsafe { std::slice::from_raw_parts(at as *const Page, MOST_CARDS) })
}

impl Page {
    /// A process that has ended holds nothing.
    fn used(&self) -> u64 {
        let me = process::id().into();
        let held = |account: &Account| match account.pid.load(SeqCst) {
            0 => 0,
            pid if pid == me || c::is_alive(pid as u32) => account.held.load(SeqCst),
            _ => 0,
        };
        self.accounts.iter().map(held).sum()
    }

    fn open_account(&self) -> Option<&Account> {
        let account = self.accounts.iter().find(|account| {
            let pid = account.pid.load(SeqCst);
            (pid == 0 || !c::is_alive(pid as u32))
                && account.pid.compare_exchange(pid, process::id().into(), SeqCst, SeqCst).is_ok()
        })?;
        account.held.store(0, SeqCst);
        Some(account)
    }
}

/// What this process has taken of one card. The agent reads this layout.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Usage {
    pub context: u64,
    pub libraries: u64,
    pub nccl: u64,
    /// 1 if it has used a library whose workspaces are estimates.
    pub estimated: u64,
    /// The most that all processes together have held.
    pub card_peak: u64,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Library {
    Blas,
    Dnn,
    Fft,
    Solver,
}

struct Context {
    page: &'static Page,
    account: &'static Account,
    usage: Usage,
    libraries: Vec<Library>,
}

impl Context {
    fn open(device: Device) -> Option<Self> {
        let page = PAGES.get(device.0)?;
        let usage = Usage { context: CARD.context, ..Usage::default() };
        let mut context = Self { page, account: page.open_account()?, usage, libraries: vec![] };
        if context.take(CARD.context).is_none() {
            context.account.pid.store(0, SeqCst);
            return None;
        }
        Some(context)
    }

    fn take(&mut self, size: u64) -> Option<()> {
        // Taking before looking keeps two processes from both getting the last of it.
        let size = Some(size).filter(|&size| size <= CARD.limit)?;
        self.account.held.fetch_add(size, SeqCst);
        let used = self.page.used();
        if used > CARD.limit {
            self.account.held.fetch_sub(size, SeqCst);
            return None;
        }
        self.page.peak.fetch_max(used, SeqCst);
        Some(())
    }
}

static CONTEXTS: Mutex<BTreeMap<Device, Context>> = Mutex::new(BTreeMap::new());

/// In all of these, `None` means that the card is full.
impl Device {
    fn in_context(self, act: impl FnOnce(&mut Context) -> Option<()>) -> Option<()> {
        let mut contexts = lock(&CONTEXTS);
        act(match contexts.get_mut(&self) {
            Some(context) => context,
            None => contexts.entry(self).or_insert(Context::open(self)?),
        })
    }

    pub fn start(self) -> Option<()> {
        self.in_context(|_| Some(()))
    }

    pub fn take(self, size: u64) -> Option<()> {
        self.in_context(|context| context.take(size))
    }

    pub fn give_back(self, size: u64) {
        if let Some(context) = lock(&CONTEXTS).get(&self) {
            context.account.held.fetch_sub(size, SeqCst);
        }
    }

    /// A library's kernels and tables stay on the card from its first use.
    pub fn load(self, library: Library) -> Option<()> {
        self.in_context(|context| {
            if !context.libraries.contains(&library) {
                context.take(CARD.library)?;
                context.libraries.push(library);
                context.usage.libraries += CARD.library;
                context.usage.estimated |= u64::from(library != Library::Blas);
            }
            Some(())
        })
    }

    pub fn take_for_nccl(self, size: u64) -> Option<()> {
        self.in_context(|context| context.take(size).map(|()| context.usage.nccl += size))
    }

    pub fn used(self) -> u64 {
        PAGES.get(self.0).map_or(0, Page::used)
    }

    /// Forgets all above `peak`, but for what is held now.
    pub fn lower_peak(self, peak: u64) {
        PAGES.get(self.0).inspect(|page| page.peak.store(peak.max(page.used()), SeqCst));
    }

    pub fn free(self) -> u64 {
        CARD.memory.saturating_sub(self.used())
    }

    /// `None` if this process has no context on it.
    pub fn usage(self) -> Option<Usage> {
        let contexts = lock(&CONTEXTS);
        let context = contexts.get(&self)?;
        Some(Usage { card_peak: context.page.peak.load(SeqCst), ..context.usage })
    }

    /// Each process on the card, with what it holds.
    pub fn holders(self) -> Vec<(u32, u64)> {
        let accounts = PAGES.get(self.0).into_iter().flat_map(|page| &page.accounts);
        accounts
            .map(|account| (account.pid.load(SeqCst) as u32, account.held.load(SeqCst)))
            .filter(|&(pid, _)| pid != 0 && c::is_alive(pid))
            .collect()
    }
}
