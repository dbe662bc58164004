//! What has spilled, and whether the next request may. python/oomless/_agent/overflow.py reads it.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::env;
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use crate::cuda::{self, OK};

/// Libraries load kernels and make handles with memory that cannot spill, so they are left some.
const MOST_HEADROOM: usize = 384 << 20;
const HEADROOM_SHARE: usize = 16;

static LIMIT: LazyLock<usize> = LazyLock::new(|| {
    env::var("OOMLESS_OVERFLOW").ok().and_then(|size| size.parse().ok()).unwrap_or(0)
});

pub struct Account {
    held: usize,
    peak: usize,
    exhausted: bool,
    has_stepped: bool,
    /// The length of each range of addresses that has host memory behind it.
    pub ranges: BTreeMap<usize, usize>,
}

pub fn account() -> MutexGuard<'static, Account> {
    static ACCOUNT: Mutex<Account> = Mutex::new(Account {
        held: 0,
        peak: 0,
        exhausted: false,
        has_stepped: false,
        ranges: BTreeMap::new(),
    });
    ACCOUNT.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Account {
    pub fn give_back(&mut self, size: usize) {
        self.held -= size;
    }
}

/// Where this thread is in one of PyTorch's requests.
#[derive(Clone, Copy, PartialEq)]
pub enum Request {
    New,
    /// It has been refused, so PyTorch has emptied its cache.
    Retried,
    /// Some of its pages have been mapped since. It may need more.
    Mapping,
}

thread_local! {
    pub static REQUEST: Cell<Request> = const { Cell::new(Request::New) };
    /// The agent is moving tensors back to the card.
    static SETTLING: Cell<bool> = const { Cell::new(false) };
}

/// Whether the card can give this much. Libraries allocate in the first step, and for new shapes.
pub fn leaves_headroom(size: usize) -> bool {
    let is_steady = {
        let account = account();
        account.has_stepped && account.held == 0
    };
    let (mut free, mut total) = (0, 0);
    is_steady
        || SETTLING.get()
        || cuda::free_and_total(&mut free, &mut total) != OK
        || free.saturating_sub(size) >= MOST_HEADROOM.min(total / HEADROOM_SHARE)
}

/// Runs `allocate` to take host memory, if this request may have it.
pub fn spill(size: usize, allocate: impl FnOnce() -> bool) -> bool {
    if SETTLING.get() {
        return false;
    }
    if REQUEST.get() == Request::New && cuda::called_by_torch() {
        REQUEST.set(Request::Retried);
        return false;
    }
    let is_allowed = {
        let mut account = account();
        let is_allowed = size <= *LIMIT - account.held;
        account.held += if is_allowed { size } else { 0 };
        is_allowed
    };
    let has_spilled = is_allowed && allocate();
    let mut account = account();
    if has_spilled {
        account.peak = account.peak.max(account.held);
    } else {
        account.held -= if is_allowed { size } else { 0 };
        account.exhausted = true;
        REQUEST.set(Request::New);
    }
    has_spilled
}

/// What is held, the most that was held as something spilled in this step, and whether the limit has been reached.
#[unsafe(no_mangle)]
extern "C" fn overflow_figures(figures: &mut [usize; 3]) {
    let account = account();
    *figures = [account.held, account.peak, account.exhausted.into()];
}

#[unsafe(no_mangle)]
extern "C" fn overflow_stepped() {
    let mut account = account();
    (account.peak, account.has_stepped) = (0, true);
}

#[unsafe(no_mangle)]
extern "C" fn overflow_settling(is_settling: bool) {
    SETTLING.set(is_settling);
}

/// Whether any of these addresses is in host memory.
#[unsafe(no_mangle)]
extern "C" fn overflow_holds(start: usize, length: usize) -> bool {
    let account = account();
    let last = account.ranges.range(..start.saturating_add(length)).next_back();
    last.is_some_and(|(at, length)| at + length > start)
}
