//! GPU memory from NVML, where there is a driver.
//!
//! It has a thread of its own: NVML takes seconds to start on some machines, and can hang.

use std::sync::{Arc, Mutex, mpsc};
use std::thread;
use std::time::Duration;

use nvml_wrapper::Nvml;
use nvml_wrapper::enums::device::UsedGpuMemory;
use nvml_wrapper::error::NvmlError;
use oomless_diagnose::Bytes;
use oomless_diagnose::record::{Driver, Gpu, GpuSample};

const INTERVAL: Duration = Duration::from_secs(1);
/// A command that ends sooner does not pay for starting NVML.
const DELAY: Duration = Duration::from_millis(300);
const LONGEST_NAME: usize = 256;

#[derive(Default)]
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
            let nvml = open().ok()?;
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

fn open() -> Result<Nvml, NvmlError> {
    // Only the driver's development package has the name without the version.
    Nvml::builder().lib_path("libnvidia-ml.so.1".as_ref()).init()
}

/// Starts asking what the cards are and who is on them. The result waits that long for the answer.
pub(crate) fn ask_the_driver() -> impl FnOnce(Duration) -> Driver {
    let (tell, told) = mpsc::channel();
    let ask = move || {
        tell.send(match open().and_then(|nvml| describe(&nvml)) {
            Ok(driver) => driver,
            Err(NvmlError::LibloadingError(_) | NvmlError::DriverNotLoaded) => Driver::Absent,
            Err(error) => Driver::Failed(error.to_string()),
        })
    };
    thread::Builder::new().spawn(ask).ok();
    move |patience| told.recv_timeout(patience).unwrap_or(Driver::Failed("no answer".into()))
}

fn describe(nvml: &Nvml) -> Result<Driver, NvmlError> {
    let gpu = |index| {
        let (device, card) = (nvml.device_by_index(index).ok()?, card(nvml, index));
        // A card that shares the host's memory has no figures of its own.
        let Card { sample, mut processes } = card.unwrap_or_default();
        processes.sort_by_key(|&(_, held)| std::cmp::Reverse(held));
        let named = |(pid, held)| (pid, nvml.sys_process_name(pid, LONGEST_NAME).ok(), held);
        let capability = device.cuda_compute_capability().ok();
        Some(Gpu {
            index,
            name: device.name().ok(),
            uuid: device.uuid().ok(),
            capability: capability.map(|it| (it.major as u32, it.minor as u32)),
            capacity: sample.capacity,
            used: sample.used,
            processes: processes.into_iter().map(named).collect(),
        })
    };
    let cuda = nvml.sys_cuda_driver_version().ok().map(nvml_wrapper::cuda_driver_version_major);
    let gpus = (0..nvml.device_count()?).filter_map(gpu).collect();
    Ok(Driver::Answered { cuda: cuda.map(|major| major as u32), gpus })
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
