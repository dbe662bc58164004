//! `oomless lerobot-train`: becomes the Python that has lerobot, which does the rest.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::{env, fs};

use crate::text;

const PROGRAM: &str = "lerobot-train";
/// As a shell exits when it cannot find a command.
const NOT_FOUND: u8 = 127;
/// Takes the program, then its arguments. That Python may be one without oomless.
const START: &str = "\
import os, sys
del sys.path[:not sys.path[0]]
try:
    from oomless.lerobot.launch import main
except ImportError:
    why = sys.executable + ' has no oomless: pip install it there'
    print(\"oomless: using LeRobot's own loader, because\", why, file=sys.stderr, flush=True)
    os.execv(sys.argv[1], [word for word in sys.argv[1:] if not word.startswith('--oomless.')])
main(sys.argv[2:])
";

#[derive(clap::Args)]
#[command(disable_help_flag = true)]
pub struct LerobotTrain {
    /// lerobot-train's own arguments, with --oomless.memory=SIZE and --oomless.threads=N.
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    arguments: Vec<OsString>,
}

impl LerobotTrain {
    pub fn execute(self) -> ExitCode {
        let Some(program) = find_program() else {
            text::say(&format!("{PROGRAM} is not on the PATH: pip install 'lerobot[training]'"));
            return ExitCode::from(NOT_FOUND);
        };
        let python = python_of(&program);
        let error =
            Command::new(&python).args(["-c", START]).arg(program).args(self.arguments).exec();
        text::say(&format!("{} cannot be run: {error}", python.display()));
        ExitCode::from(NOT_FOUND)
    }
}

/// The one that was installed with this command, or else the first on the PATH.
fn find_program() -> Option<PathBuf> {
    let called =
        env::args_os().next().map(PathBuf::from).filter(|path| path.components().count() > 1);
    let own = called.into_iter().chain(env::current_exe().ok());
    let beside = own.map(|path| path.with_file_name(PROGRAM));
    let path = env::var_os("PATH").unwrap_or_default();
    beside
        .chain(env::split_paths(&path).map(|folder| folder.join(PROGRAM)))
        .find(|one| one.is_file())
}

/// The one on a script's first line. A long path is not written there, and a shim has a shell.
fn python_of(program: &Path) -> PathBuf {
    let script = fs::read_to_string(program).unwrap_or_default();
    let named = script.lines().next().and_then(|line| line.strip_prefix("#!")).map(str::trim);
    let named =
        named.filter(|path| path.rsplit('/').next().is_some_and(|name| name.starts_with("python")));
    let beside = fs::canonicalize(program).map(|path| path.with_file_name("python3"));
    let mut found = named.map(PathBuf::from).into_iter().chain(beside);
    found.find(|python| python.is_file()).unwrap_or("python3".into())
}

// `accelerate launch $(which oomless)` and torchrun hand this file to Python, which runs any file
// that has a zip archive near its end. A stripped program ends with sections like this one.
// It has one stored file: its header, its text, the directory and the directory's end.
#[cfg(target_os = "linux")]
std::arch::global_asm!(
    r#"
    .pushsection .oomless.zip, "", %progbits
    7:  .ascii "PK\003\004"
        .short 20, 0, 0, 0, 33
        .long {checksum}, 3f - 2f, 3f - 2f
        .short 11, 0
        .ascii "__main__.py"
    2:  .ascii "from oomless.__main__ import main; main()"
    3:  .ascii "PK\001\002"
        .short 20, 20, 0, 0, 0, 33
        .long {checksum}, 3b - 2b, 3b - 2b
        .short 11, 0, 0, 0, 0
        .long 0, 0
        .ascii "__main__.py"
    4:  .ascii "PK\005\006"
        .short 0, 0, 1, 1
        .long 4b - 3b, 3b - 7b
        .short 0
    .popsection
    "#,
    checksum = const 0x8b4269fb_u32,
);
