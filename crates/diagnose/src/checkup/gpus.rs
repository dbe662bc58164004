//! Whether this torch can run on the cards, and who is on them already.

use super::{Verdict, mend};
use crate::cards::has_kernels;
use crate::record::{Checkup, Driver, Gpu, Machine};
use crate::{Bytes, Cause, Finding};

/// A card is taken when more than this share of it, and more than this much, is in use.
const TAKEN: (f64, Bytes) = (0.5, Bytes::mib(1 << 10));
const MOST_NAMED: usize = 4;
/// CUDA 12.8 was the first for these cards, and torch's builds with it dropped those before Turing.
const BLACKWELL: (u32, u32) = (10, 0);
const TURING: (u32, u32) = (7, 5);

pub(super) fn all(checkup: &Checkup, machine: &Machine) -> Vec<Verdict> {
    let (cuda, gpus) = match &machine.driver {
        Driver::Answered { cuda, gpus } if !gpus.is_empty() => (*cuda, gpus),
        Driver::Failed(why) => return vec![Verdict::Failed(format!("the GPUs (NVML: {why})"))],
        _ => return vec![Verdict::Absent("an NVIDIA GPU".into())],
    };
    let visible = visible(gpus, machine.visible.as_deref());
    if visible.is_empty() {
        return vec![Verdict::Absent("a whole GPU in CUDA_VISIBLE_DEVICES".into())];
    }
    let mut verdicts = vec![kernels(checkup, &visible, cuda)];
    // A job takes the first. That others are busy is how a shared machine should look.
    let taken = is_taken(visible[0]).then(|| taken(visible[0], &visible));
    let listed = visible.iter().skip(usize::from(taken.is_some()));
    verdicts.extend(listed.map(|gpu| Verdict::Sound(format!("{} ({})", name(gpu), holders(gpu)))));
    verdicts.extend(taken.map(|finding| Verdict::Faulty(vec![finding])));
    verdicts
}

/// As CUDA reads the list: indices or the starts of UUIDs, up to the first that names no card.
fn visible<'a>(gpus: &'a [Gpu], list: Option<&str>) -> Vec<&'a Gpu> {
    let Some(list) = list else { return gpus.iter().collect() };
    let named = |entry: &str| {
        let by_uuid = |uuid: &String| entry.starts_with("GPU-") && uuid.starts_with(entry);
        gpus.iter().find(|gpu| entry.parse() == Ok(gpu.index) || gpu.uuid.iter().any(by_uuid))
    };
    list.split(',').map(str::trim).map_while(named).collect()
}

fn name(gpu: &Gpu) -> String {
    let model = gpu.name.as_ref().map_or(String::new(), |model| format!(", {model}"));
    format!("GPU {}{model}", gpu.index)
}

fn holders(gpu: &Gpu) -> String {
    let named = gpu.processes.iter().take(MOST_NAMED).map(|(pid, name, held)| {
        let name = name.as_deref().and_then(|name| name.rsplit('/').next()).unwrap_or("process");
        format!(", {held} held by {name} {pid}")
    });
    format!("{} free of {}{}", gpu.capacity - gpu.used, gpu.capacity, named.collect::<String>())
}

fn is_taken(gpu: &Gpu) -> bool {
    gpu.used.of(gpu.capacity) > TAKEN.0 && gpu.used > TAKEN.1
}

fn taken(gpu: &Gpu, visible: &[&Gpu]) -> Finding {
    let finding = Finding::new(Cause::GpuOtherProcess)
        .headed(format!("something else holds most of GPU {}", gpu.index))
        .size("capacity_bytes", gpu.capacity)
        .because(format!("{}: {}.", name(gpu), holders(gpu)));
    let list = |numbers: Vec<u32>| numbers.iter().map(u32::to_string).collect::<Vec<_>>().join(",");
    let free = list(visible.iter().filter(|gpu| !is_taken(gpu)).map(|gpu| gpu.index).collect());
    let pids = list(gpu.processes.iter().map(|(pid, ..)| *pid).collect());
    match (free.as_str(), pids.as_str()) {
        ("", "") => finding.mend("nvidia-smi").fix("run that on the host: no process shows from here"),
        ("", _) => finding
            .mend(format!("ps -o pid,user,etime,args -p {pids}"))
            .fix("end what that shows if it is yours, or wait for it. In a container, run it on the host"),
        _ => finding.mend(format!("export CUDA_DEVICE_ORDER=PCI_BUS_ID CUDA_VISIBLE_DEVICES={free}")),
    }
}

fn kernels(checkup: &Checkup, visible: &[&Gpu], driver: Option<u32>) -> Verdict {
    let torch =
        checkup.package("torch").and_then(|torch| Some((torch.label(), torch.trial.as_ref()?)));
    let torch = torch.filter(|(_, trial)| !trial.architectures.is_empty()).zip(checkup.cuda);
    let cards = || visible.iter().filter_map(|gpu| Some((gpu, gpu.capability?)));
    let Some(((label, trial), cuda)) = torch else {
        return Verdict::Absent("a torch with CUDA".into());
    };
    let build = |capability| match driver {
        Some(..=11) => "cu118",
        Some(12) if capability >= BLACKWELL => "cu128",
        Some(13..) | None if capability >= TURING => "cu130",
        _ => "cu126",
    };
    let finding = Finding::new(Cause::AbiMismatch);
    if let Some((gpu, capability @ (major, minor))) =
        cards().find(|(_, capability)| !has_kernels(&trial.architectures, *capability))
    {
        let finding = finding
            .headed(format!("{label} has no kernels for {}", name(gpu)))
            .because(format!(
                "The card is sm_{major}{minor}, and torch was built for {}. The first operation on it would fail.",
                trial.architectures.join(", ")
            ));
        return Verdict::Faulty(vec![finding.mend(mend::other_torch(checkup, build(capability)))]);
    }
    // A compatibility package can make up for an old driver.
    if let Some(driver) = driver.filter(|&driver| driver < cuda && trial.sees_gpu == Some(false)) {
        let newest = cards().map(|(_, capability)| capability).max().unwrap_or_default();
        let finding = finding
            .headed(format!("the NVIDIA driver is too old for {label}"))
            .because(format!("torch was built with CUDA {cuda}, and the driver runs CUDA {driver}. So torch sees no GPU."))
            .mend(mend::other_torch(checkup, build(newest)))
            .fix("or update the driver");
        return Verdict::Faulty(vec![finding]);
    }
    match cards().next() {
        Some((_, (major, minor))) => Verdict::Sound(format!("torch's kernels (sm_{major}{minor})")),
        None => Verdict::Absent("the card's architecture".into()),
    }
}
