//! GPU memory from NVML, where there is a driver.
//!
//! It has a thread of its own: NVML takes seconds to start on some machines, and can hang.

use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use nvml_wrapper::Nvml;
use nvml_wrapper::enums::device::UsedGpuMemory;
use oomless_diagnose::Bytes;
use oomless_diagnose::record::GpuSample;

const INTERVAL: Duration = Duration::from_secs(1);
/// A command that ends sooner does not pay for starting NVML.
const DELAY: Duration = Duration::from_millis(300);

struct Card {
    sample: GpuSample,
    processes: Vec<(u32, Bytes)>,
}

#[derive(Default)]
pub(super) struct Gpus(Arc<Mutex<Vec<Card>>>);

impl Gpus {
    pub fn start() -> Self {
        let latest = Arc::new(Mutex::new(Vec::new()));
        let shared = Arc::downgrade(&latest);
        let poll = move || {
            thread::sleep(DELAY);
            // Only the driver's development package has the name without the version.
            let nvml = Nvml::builder().lib_path("libnvidia-ml.so.1".as_ref()).init().ok()?;
            loop {
                let cards =
                    (0..nvml.device_count().ok()?).filter_map(|index| card(&nvml, index)).collect();
                *shared.upgrade()?.lock().ok()? = cards;
                thread::sleep(INTERVAL);
            }
        };
        thread::Builder::new().spawn::<_, Option<()>>(poll).ok();
        Self(latest)
    }

    pub fn sample(&self, is_jobs: impl Fn(u32) -> bool) -> Vec<GpuSample> {
        let Ok(cards) = self.0.lock() else { return Vec::new() };
        // In a container the driver gives the host's ids, and then none of them is ours.
        let ids_match = cards.iter().flat_map(|card| &card.processes).any(|(pid, _)| is_jobs(*pid));
        let held = |card: &Card| {
            card.processes.iter().filter(|(pid, _)| is_jobs(*pid)).map(|(_, held)| *held).sum()
        };
        cards
            .iter()
            .map(|card| GpuSample { job: ids_match.then(|| held(card)), ..card.sample.clone() })
            .collect()
    }
}

fn card(nvml: &Nvml, index: u32) -> Option<Card> {
    let device = nvml.device_by_index(index).ok()?;
    let memory = device.memory_info().ok()?;
    let processes =
        device.running_compute_processes().unwrap_or_default().into_iter().filter_map(|process| {
            let UsedGpuMemory::Used(held) = process.used_gpu_memory else { return None };
            Some((process.pid, Bytes(held)))
        });
    let sample =
        GpuSample { index, capacity: Bytes(memory.total), used: Bytes(memory.used), job: None };
    Some(Card { sample, processes: processes.collect() })
}
