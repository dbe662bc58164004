//! What the library tells the Python agent. python/oomless/_agent/rehearsal/nullgpu.py calls these.

use std::sync::OnceLock;

use crate::c::Out;
use crate::card::Device;
use crate::ledger::Usage;
use crate::{imports, nccl};

struct Listener {
    /// May replace the zeros that a read from the device gave.
    on_read: extern "C" fn(Out<u8>, usize),
    /// A kernel from outside torch may have written to tensors that the agent thinks it knows.
    on_foreign_kernel: extern "C" fn(),
}

static LISTENER: OnceLock<Listener> = OnceLock::new();

#[unsafe(no_mangle)]
extern "C" fn nullgpu_listen(
    on_read: extern "C" fn(Out<u8>, usize),
    on_foreign_kernel: extern "C" fn(),
) {
    LISTENER.set(Listener { on_read, on_foreign_kernel }).ok();
}

/// Returns the card's index among all cards, or -1 if this process has not used it.
#[unsafe(no_mangle)]
extern "C" fn nullgpu_usage(ordinal: i32, out: Out<Usage>) -> i32 {
    let used = Device::at(ordinal).and_then(|device| Some((device, device.usage()?)));
    used.map_or(-1, |(device, usage)| {
        out.set(usage);
        device.0 as i32
    })
}

#[unsafe(no_mangle)]
extern "C" fn nullgpu_lower_peak(ordinal: i32, peak: u64) {
    Device::at(ordinal).inspect(|device| device.lower_peak(peak));
}

/// Returns -1 if there has been none since the last call.
#[unsafe(no_mangle)]
extern "C" fn nullgpu_take_reduction() -> i32 {
    nccl::LAST_REDUCTION.replace(-1)
}

pub fn device_was_read(to: Out<u8>, length: usize) {
    if let Some(listener) = LISTENER.get() {
        (listener.on_read)(to, length);
    }
}

pub fn foreign_kernel_ran() {
    if let Some(listener) = LISTENER.get() {
        (listener.on_foreign_kernel)();
    }
}

/// `function` is the kernel's stub on the host, which lies in the library that it belongs to.
pub fn kernel_ran(function: usize) {
    if !imports::is_in_torch(function) {
        foreign_kernel_ran();
    }
}
