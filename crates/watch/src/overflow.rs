//! `--overflow`: preloads the library that spills, once it is sure that the host can hold the spill.

use std::ffi::OsString;
use std::path::Path;
use std::process::Command;
use std::{env, fs, io};

use oomless_diagnose::Bytes;

use crate::job::prepend;

const LIBRARY: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/liboverflow.so"));
/// The options by which torchrun, accelerate and DeepSpeed take their number of local ranks.
const RANK_OPTIONS: [&str; 3] = ["--nproc-per-node", "--num-processes", "--num-gpus"];

#[derive(Debug, thiserror::Error)]
#[error(
    "was not started: --overflow {size} for each of {ranks} local rank(s) is more than the {room} \
     that the host's memory limit leaves. Pinned memory cannot be swapped out, so give a smaller size"
)]
pub struct TooLarge {
    size: Bytes,
    ranks: u64,
    room: Bytes,
}

/// `gpus` is how many the machine has, if that is known.
pub(crate) fn check(
    size: Bytes,
    command: &[OsString],
    gpus: Option<u64>,
    room: Bytes,
) -> Result<(), TooLarge> {
    let ranks = local_ranks(command, gpus);
    match size * ranks as f64 > room {
        true => Err(TooLarge { size, ranks, room }),
        false => Ok(()),
    }
}

fn local_ranks(command: &[OsString], gpus: Option<u64>) -> u64 {
    let words: Vec<_> =
        command.iter().map(|word| word.to_string_lossy().replace('_', "-")).collect();
    let words: Vec<_> = words.iter().flat_map(|word| word.split(['=', ' '])).collect();
    let given = words.windows(2).find(|pair| RANK_OPTIONS.contains(&pair[0]));
    // torchrun's "gpu" and "auto" mean one for each card.
    let launched = given.and_then(|pair| pair[1].parse().ok().or(gpus));
    let beside_us = || env::var("LOCAL_WORLD_SIZE").ok()?.parse().ok();
    launched.or_else(beside_us).unwrap_or(1).max(1)
}

/// Call this last, so that its library comes before any other that is preloaded.
pub(crate) fn offer_to(command: &mut Command, size: Bytes, folder: &Path) -> io::Result<()> {
    let library = folder.join("liboverflow.so");
    fs::write(&library, LIBRARY)?;
    prepend(command, "LD_PRELOAD", library);
    command.env("OOMLESS_OVERFLOW", size.0.to_string());
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::local_ranks;

    #[test]
    fn ranks_are_read_from_each_launchers_option() {
        let ranks =
            |line: &str| local_ranks(&line.split(',').map(Into::into).collect::<Vec<_>>(), Some(6));
        assert_eq!(ranks("torchrun,--nproc_per_node=8,train.py"), 8);
        assert_eq!(ranks("accelerate,launch,--num_processes,4,train.py"), 4);
        assert_eq!(ranks("bash,-c,torchrun --nproc-per-node gpu train.py"), 6);
    }
}
