//! The commands that mend an environment. None of those for an extension touches torch.

use super::pairs;
use crate::record::{Checkup, Package, Python};

const PYTORCH_WHEELS: &str = "https://download.pytorch.org/whl";
/// PyAV 14 is the first to stop a decoder's threads at `close()`. LeRobot takes none after 15.
const SOUND_PYAV: &str = "av>=14,<16";
const BUILDS: [&str; 4] = ["cu", "cpu", "rocm", "xpu"];
const CONDAS: [&str; 3] = ["conda", "mamba", "micromamba"];

/// One line for a shell. No path or version holds a NUL, which is all that cannot be quoted.
fn line<'a>(words: impl IntoIterator<Item = &'a str>) -> String {
    shlex::try_join(words).unwrap_or_default()
}

fn has(python: &Python, tool: &str) -> bool {
    python.tools.iter().any(|found| found == tool)
}

/// By pip where the environment has it, and else by uv. Both take the same options.
fn install(python: &Python, target: Option<&str>, words: &[&str]) -> String {
    let executable = python.executable.as_str();
    let by_uv = !python.has_pip && has(python, "uv");
    let tool = match by_uv {
        true => ["uv", "pip", "install", "--python", executable].to_vec(),
        false => [executable, "-m", "pip", "install"].to_vec(),
    };
    let target = target.into_iter().flat_map(|target| ["--upgrade", "--target", target]);
    let command = line(tool.into_iter().chain(target).chain(words.iter().copied()));
    match python.has_pip || by_uv {
        true => command,
        false => format!("{} && {command}", line([executable, "-m", "ensurepip"])),
    }
}

fn replace(python: &Python, package: &Package, words: &[&str]) -> String {
    let words = [&["--no-deps", "--force-reinstall"], words].concat();
    install(python, package.target.as_deref(), &words)
}

/// Installs the wheel that was built for this torch, where the tables know of one.
pub(super) fn suited_wheel(checkup: &Checkup, package: &Package, torch: &str) -> Option<String> {
    let wanted =
        format!("{}=={}", package.name, pairs::suited(&package.name, torch, checkup.cuda)?);
    // Only a torch from PyTorch's own index has a tag in its metadata.
    let tagged = checkup.package("torch").and_then(|torch| torch.version.as_ref()?.split_once('+'));
    let is_build = |tag: &&str| BUILDS.iter().any(|kind| tag.starts_with(kind));
    let needs_less = checkup.cuda.is_none() && package.cuda().is_some();
    let build = tagged.map(|(_, tag)| tag).filter(is_build).or(needs_less.then_some("cpu"));
    // torchcodec's plain wheels suit any build.
    let index = build
        .filter(|_| pairs::is_released(torch) && package.name != "torchcodec")
        .map(|build| format!("{PYTORCH_WHEELS}/{build}"));
    let index = index.iter().flat_map(|index| ["--index-url", index]);
    let words: Vec<_> = std::iter::once(wanted.as_str()).chain(index).collect();
    Some(replace(&checkup.python, package, &words))
}

/// Compiles it again, against the torch that is installed.
pub(super) fn rebuild(python: &Python, package: &Package) -> String {
    let public = package.version.as_deref().and_then(|version| version.split('+').next());
    let pinned = public.map_or(package.name.clone(), |to| format!("{}=={to}", package.name));
    let what = match &package.source {
        Some(source) if package.is_editable => ["--editable", source].to_vec(),
        Some(source) => [source.as_str()].to_vec(),
        None => ["--no-binary", &package.name, &pinned].to_vec(),
    };
    replace(python, package, &[&["--no-build-isolation", "--no-cache-dir"], &what[..]].concat())
}

pub(super) fn pyav(python: &Python, package: &Package) -> String {
    replace(python, package, &["--only-binary", "av", SOUND_PYAV])
}

/// Installs the same torch again, with the libraries that it depends on.
pub(super) fn same_torch(python: &Python, package: &Package) -> String {
    let (public, tag) = match package.version.as_deref() {
        Some(version) => version.split_once('+').map_or((version, None), |(a, b)| (a, Some(b))),
        None => ("2.*", None),
    };
    let wanted = format!("torch=={public}");
    let index = tag.map(|tag| format!("{PYTORCH_WHEELS}/{tag}"));
    let index = index.iter().flat_map(|index| ["--index-url", index]);
    let words: Vec<_> = ["--force-reinstall", &wanted].into_iter().chain(index).collect();
    install(python, package.target.as_deref(), &words)
}

/// Installs torch and its own extensions as built with another CUDA, such as `cu126`.
pub(super) fn other_torch(checkup: &Checkup, build: &str) -> String {
    let index = format!("{PYTORCH_WHEELS}/{build}");
    let family = ["torch", "torchvision", "torchaudio", "torchcodec"];
    let present = family.into_iter().filter(|name| checkup.package(name).is_some());
    let words: Vec<_> = present.chain(["--force-reinstall", "--index-url", &index]).collect();
    install(&checkup.python, None, &words)
}

/// Installs an FFmpeg from `oldest` to `newest`. With `system_has_another`, the system's will not do.
pub(super) fn ffmpeg(
    python: &Python,
    (oldest, newest): (u32, u32),
    system_has_another: bool,
) -> String {
    let wanted = format!("ffmpeg>={oldest},<{}", newest + 1);
    let conda = CONDAS.into_iter().find(|tool| has(python, tool)).unwrap_or(CONDAS[0]);
    let from_forge = |verb| line([conda, verb, "-y", "-c", "conda-forge", &wanted, "-p"]);
    match &python.conda {
        Some(prefix) => format!("{} {}", from_forge("install"), line([prefix.as_str()])),
        None if has(python, "apt-get") && !system_has_another => {
            let sudo = if python.is_root { "" } else { "sudo " };
            format!("{sudo}apt-get update && {sudo}apt-get install -y ffmpeg")
        }
        None => format!(
            "{} ~/ffmpeg && export LD_LIBRARY_PATH=~/ffmpeg/lib${{LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}}",
            from_forge("create")
        ),
    }
}
