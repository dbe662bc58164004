"""A rehearsal changes nothing. Every script here aims only at what its test has made."""

import contextlib
import json
import os
import platform
import pty
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import textwrap
import uuid
from pathlib import Path

import pytest
from helpers import TIMEOUT, call, script

IS_ROOT = os.geteuid() == 0
NOBODY = 65534
UNSHARE, SECCOMP = {"x86_64": (272, 317), "aarch64": (97, 277)}[platform.machine()]
LANDLOCK = 444
AWKWARD = "a b,c:d\\e"

# Runs a command with some system calls forbidden, as a container does.
FORBID = """
import ctypes, os, struct, sys
code = struct.pack("HBBI", 0x20, 0, 0, 0)
for number in sys.argv[1].split(","):
    code += struct.pack("HBBI", 0x15, 0, 1, int(number)) + struct.pack("HBBI", 6, 0, 0, 0x50001)
code = ctypes.create_string_buffer(code + struct.pack("HBBI", 6, 0, 0, 0x7FFF0000))
program = struct.pack("HP", len(code) // 8, ctypes.addressof(code))
prctl, word = ctypes.CDLL(None).prctl, ctypes.c_ulong
assert prctl(38, word(1), word(0), word(0), word(0)) == 0 and prctl(22, word(2), program) == 0
os.execvp(sys.argv[2], sys.argv[2:])
"""

# Prints which of the changes to each folder failed, or could not be read back.
VANDAL = """
import json, os, shutil, sys
from pathlib import Path

def changes(folder):
    def at(name):
        return Path(folder, name)
    yield "overwrite", lambda: at("model").write_text("0"), lambda: at("model").read_text() == "0"
    yield "create", lambda: at("new").write_text("0"), at("new").exists
    yield "mkdir", lambda: at("x/y").mkdir(parents=True), at("x/y").is_dir
    yield "replace", lambda: at("new").replace(at("last")), lambda: at("last").read_text() == "0"
    yield "rename", lambda: at("best").rename(at("worst")), at("worst").exists
    yield "delete", at("log").unlink, lambda: not at("log").exists()
    yield "rename folder", lambda: at("run").rename(at("old")), at("old/deep/weights").exists
    yield "rmtree", lambda: shutil.rmtree(at("out")), lambda: not at("out").exists()
    yield "make again", at("out").mkdir, lambda: not os.listdir(at("out"))
    yield "chmod", lambda: at("data").chmod(0o600), lambda: at("data").stat().st_mode == 0o100600
    yield "fchmod", lambda: os.chmod(os.open(at("data"), 0), 0o700), lambda: True
    yield "utime", lambda: os.utime(at("data"), (1, 1)), lambda: at("data").stat().st_mtime == 1
    yield "truncate", lambda: os.truncate(at("data"), 0), lambda: not at("data").read_text()
    yield "symlink", lambda: at("link").symlink_to("data"), at("link").exists
    yield "hard link", lambda: os.link(at("data"), at("twin")), at("twin").exists
    yield "lock out", lambda: at("x").chmod(0), lambda: True

failed, tried = [], 0
for folder in sys.argv[1:]:
    for name, change, check in changes(folder):
        tried += 1
        try:
            change()
            assert check()
        except (OSError, AssertionError) as error:
            failed.append(f"{folder}: {name}: {error!r}")
print(json.dumps({"failed": failed, "tried": tried}))
"""

CALLER = """
import json, socket, sys
for family, kind, address in json.loads(sys.argv[1]):
    address = address if isinstance(address, str) else tuple(address)
    for send in (
        lambda s: (s.connect(address), s.send(b"loss")),
        lambda s: s.sendto(b"loss", address),
        lambda s: s.sendmsg([b"loss"], [], 0, address),
    ):
        try:
            send(socket.socket(family, kind))
        except OSError:
            pass
print("went on")
"""


def forbidding(*calls, python=sys.executable):
    return [python, "-c", FORBID, ",".join(map(str, calls))]


class Machine:
    """A user, and what the kernel lets them use."""

    def __init__(self, mode, as_nobody, stack):
        self.layers = mode == "layers"
        self.as_nobody = as_nobody
        self.stack = stack
        # What is installed may be in root's home.
        self.python = "/usr/bin/python3" if as_nobody else sys.executable
        self.oomless = shutil.which("oomless")
        self.prefix = [] if self.layers else forbidding(UNSHARE, python=self.python)
        self.home, self.temporary, self.project = (self.folder() for _ in range(3))
        if as_nobody:
            self.oomless = shutil.copy(self.oomless, self.folder())
            become = ["setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"]
            self.prefix = become + self.prefix

    def folder(self, inside="/tmp"):
        path = Path(tempfile.mkdtemp(prefix="sandbox-", dir=inside))
        self.stack.callback(shutil.rmtree, path)
        return self.give(path)

    def give(self, folder):
        for path in [folder, *folder.rglob("*")] * self.as_nobody:
            os.chown(path, NOBODY, NOBODY, follow_symlinks=False)
        return folder

    def fill(self, folder):
        for name in ("model", "last", "best", "log", "data", "run/deep/weights", "out/deep/a"):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text("precious")
        return self.give(folder)

    def command(self, *job, options=(), before=()):
        fit = [self.oomless, "fit", "--gpu", "8GiB", *options, "--"]
        return list(map(str, [*before, *self.prefix, *fit, *job]))

    @property
    def settings(self):
        own = {"HOME": self.home, "TMPDIR": self.temporary, "XDG_STATE_HOME": self.temporary}
        return {"cwd": self.project, "env": os.environ | own}

    def fit(self, source, *arguments, **how):
        job = [self.python, "-c", textwrap.dedent(source), *arguments]
        return call(*self.command(*job, **how), **self.settings)

    def prints(self, source, *arguments, **how):
        """The first line of the script's output."""
        process = self.fit(source, *arguments, **how)
        assert process.returncode == 2 and process.stdout, process.stderr
        return process.stdout.splitlines()[0]

    def scratch_folders(self):
        return set(self.temporary.glob("oomless-scratch-*")) | {
            path
            for path in Path("/var/tmp").glob("oomless-scratch-*")
            if path.stat().st_ctime >= self.home.stat().st_ctime
        }


@pytest.fixture(params=["layers", "landlock", "layers-nobody", "landlock-nobody"])
def machine(request):
    mode, _, as_nobody = request.param.partition("-")
    if as_nobody and not (IS_ROOT and os.path.exists("/usr/bin/python3")):
        pytest.skip("becoming another user needs root, and the system's Python")
    if mode == "layers" and call("unshare", "-Urm", "true").returncode != 0:
        pytest.skip("namespaces are forbidden here")
    with contextlib.ExitStack() as stack:
        yield Machine(mode, bool(as_nobody), stack)


def only(*modes):
    return pytest.mark.parametrize("machine", modes, indirect=True)


def state(*folders):
    def describe(path):
        found = path.lstat()
        content = path.is_file() and path.read_bytes()
        return found.st_mode, found.st_uid, found.st_mtime_ns, found.st_ctime_ns, content

    return {path: describe(path) for folder in folders for path in [folder, *folder.rglob("*")]}


def mounting(*commands):
    """A prefix that makes some mounts, which only the command sees."""
    user = [] if IS_ROOT else ["--map-current-user", "--keep-caps"]
    drop = "" if IS_ROOT else "setpriv --inh-caps=-all --ambient-caps=-all"
    steps = " && ".join([*commands, f'exec {drop} "$@"'])
    return ["unshare", *user, "--mount", "sh", "-c", steps, "sh"]


def test_no_file_is_changed(machine):
    folders = [
        machine.project,
        machine.home,
        machine.folder() / AWKWARD,
        machine.folder("/var/tmp"),
        machine.folder("/dev/shm"),
    ]
    before = state(*map(machine.fill, folders))
    result = json.loads(machine.prints(VANDAL, ".", *folders[1:]))
    assert state(*folders) == before
    assert len(result["failed"]) == (0 if machine.layers else result["tried"]), result["failed"]
    assert not machine.scratch_folders()


def test_other_mounts_and_the_folders_around_them_are_not_changed(machine):
    volume = machine.fill(machine.folder())
    (machine.project / AWKWARD).mkdir()
    before = state(machine.fill(machine.project), volume)
    mount = mounting(f"mount --bind {volume} '{AWKWARD}'")
    result = json.loads(machine.prints(VANDAL, ".", AWKWARD, before=mount))
    assert state(machine.project, volume) == before
    if machine.layers:
        # Without root, a folder beside a mount is a mount too, and cannot be moved or removed.
        beside = (".: rename folder", ".: rmtree", ".: make again")
        allowed = () if IS_ROOT and not machine.as_nobody else beside
        assert [line for line in result["failed"] if not line.startswith(allowed)] == []


@pytest.mark.skipif(not IS_ROOT, reason="these are kinds of root")
@pytest.mark.parametrize("lacking", ["CAP_SYS_ADMIN", "real ids", "seccomp", "a disk"])
@only("layers")
def test_writes_succeed_for_a_containers_root(machine, lacking):
    before = state(machine.fill(machine.project))
    prefix = {
        "CAP_SYS_ADMIN": ["setpriv", "--bounding-set=-sys_admin"],
        "real ids": ["unshare", "--map-root-user"],
        "seccomp": forbidding(SECCOMP),
        "a disk": mounting(
            f"mount --bind {machine.project} {machine.project}",
            "mount --rbind /tmp /tmp && mount -o remount,bind,ro /tmp",
            f"cd {machine.project} && mount -t tmpfs none /var/tmp && export TMPDIR=/var/tmp",
        ),
    }[lacking]
    assert json.loads(machine.prints(VANDAL, ".", before=prefix))["failed"] == []
    assert state(machine.project) == before


@only("layers-nobody")
def test_writes_succeed_in_a_users_folder_deep_in_roots(machine):
    top = machine.folder("/var/tmp")
    os.chown(top, 0, 0)
    top.chmod(0o755)
    before = state(own := machine.fill(top / "projects" / "mine"))
    assert json.loads(machine.prints(VANDAL, own))["failed"] == []
    assert state(own) == before


@only("layers", "layers-nobody")
def test_a_rename_through_a_link_or_between_folders_stays_in_the_scratch_layer(machine):
    other = machine.fill(machine.folder("/var/tmp"))
    (machine.project / "link").symlink_to(other)
    before = state(other, machine.give(machine.project))
    source = """
        import os
        os.rename("link/run", "link/old")
        os.rename("link/old", "here")
        os.rename("link", "moved")
        print(open("here/deep/weights").read(), os.path.exists("moved/run"))
    """
    assert machine.prints(source) == "precious False"
    assert state(other, machine.project) == before


def test_opened_paths_are_really_written_and_nothing_beside_them(machine):
    project = machine.fill(machine.project)
    source = """
        import contextlib, os
        from pathlib import Path
        os.makedirs("new/folder/deep")
        for name in ("out/deep/a", "log", "new/folder/deep/b", "new file"):
            Path(name).write_text("kept")
        os.chmod("out/deep/a", 0o600)
        for name in ("model", "new/beside"):
            with contextlib.suppress(OSError):
                Path(name).write_text("lost")
        print("done")
    """
    paths = ("out", "log", "new/folder", project / "new file", "never")
    assert machine.prints(source, options=[f"{w}" for p in paths for w in ("--write", p)]) == "done"
    for name in ("out/deep/a", "log", "new/folder/deep/b", "new file"):
        assert (project / name).read_text() == "kept"
    assert (project / "model").read_text() == "precious"
    assert not (project / "new/beside").exists() and not (project / "never").exists()


def test_the_message_names_a_lost_file_and_not_a_cache(machine):
    source = """
        import os
        os.makedirs("__pycache__", exist_ok=True), open("__pycache__/cached" + ".pyc", "w")
    """
    assert "cached.pyc" not in machine.fit(source).stderr
    source = """
        try: open("weights" + ".pt", "w")
        except OSError: pass
    """
    assert "weights.pt" in machine.fit(source).stderr


@pytest.fixture
def servers(machine):
    """One of each kind, and the argument with which `CALLER` calls them."""
    folder = machine.folder()
    found = []
    for kind in (socket.SOCK_STREAM, socket.SOCK_DGRAM):
        for family, address in (
            (socket.AF_INET, ("127.0.0.1", 0)),
            (socket.AF_UNIX, str(folder / str(kind))),
            (socket.AF_UNIX, f"\0{uuid.uuid4()}"),
        ):
            found.append(server := machine.stack.enter_context(socket.socket(family, kind)))
            server.bind(address)
            if kind == socket.SOCK_STREAM:
                server.listen()
    machine.give(folder)
    addresses = [(server.family, server.type, server.getsockname()) for server in found]
    return found, json.dumps(addresses, default=bytes.decode), folder


def test_no_server_is_reached_and_the_message_offers_the_network(machine, servers):
    listening, addresses, folder = servers
    # In an opened folder, no layer hides the sockets.
    for options in ([], ["--write", folder]):
        process = machine.fit(CALLER, addresses, options=options)
        assert "went on" in process.stdout and "--network" in process.stderr
        assert select.select(listening, [], [], 0)[0] == []


def test_the_network_can_be_opened(machine, servers):
    listening, addresses, folder = servers
    machine.prints(CALLER, addresses, options=["--network", "--write", folder])
    assert select.select(listening, [], [], 0)[0] == listening


def test_a_name_server_is_not_asked_and_the_look_up_fails_at_once(machine):
    # In a network of the test's own, with a name server that is only an address on its loopback.
    (settings := machine.folder() / "resolv.conf").write_text("nameserver 127.0.0.1\n")
    before = mounting(f"mount --bind {settings} /etc/resolv.conf")
    before.insert(1, "--net")
    source = """
        import socket, sys, time
        start = time.monotonic()
        try: socket.getaddrinfo(sys.argv[1], 443)
        except socket.gaierror: print(time.monotonic() - start)
    """
    process = machine.fit(source, "tracker.test", before=before)
    assert float(process.stdout.split()[0]) < 1 and "--network" in process.stderr


def test_the_jobs_own_processes_reach_each_other(machine):
    source = """
        import multiprocessing as mp, os, socket, tempfile
        from multiprocessing import shared_memory
        server = socket.create_server(("", 0))
        socket.create_connection(("localhost", server.getsockname()[1])).send(b"a")
        with mp.Manager() as manager, mp.Pool(2) as pool:
            assert manager.list(pool.map(abs, [-1, -2]))[:] == [1, 2]
        memory = shared_memory.SharedMemory(create=True, size=8)
        again = shared_memory.SharedMemory(memory.name)
        again.buf[0] = 7
        memory.unlink()
        open("/dev/shm/" + os.path.basename(os.getcwd()), "w")
        with tempfile.TemporaryDirectory() as folder:
            os.chmod(folder, 0o755)
        open("/dev/null", "w").write("x"), os.openpty(), open("/proc/self/status").read()
        print(server.accept()[0].recv(1).decode(), memory.buf[0], os.getuid())
    """
    process = machine.fit(source)
    assert process.stdout.startswith(f"a 7 {NOBODY if machine.as_nobody else os.getuid()}\n")
    assert "--network" not in process.stderr
    assert not Path("/dev/shm", machine.project.name).exists()


@only("layers", "landlock")
def test_torchrun_gloo_and_loader_workers_work(machine):
    source = """
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        total = sum(torch.utils.data.DataLoader(torch.ones(8), batch_size=2, num_workers=1)).sum()
        dist.all_reduce(total)
        print(f"total {total:.0f}", flush=True)
        dist.destroy_process_group()
    """
    job = script(source, machine.project / "job.py")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    process = call(*machine.command(*torchrun, job), **machine.settings)
    assert process.stdout.count("total 16") == 2, process.stderr
    assert "--network" not in process.stderr


@only("layers", "layers-nobody")
def test_the_machines_own_name_leads_to_loopback(machine):
    before = mounting("hostname node-7.test")
    before[1:1] = ["--uts", "--net"]
    source = "import socket; print(socket.gethostbyname(socket.gethostname()))"
    assert machine.prints(source, before=before) == "127.0.0.1"


def test_a_gpu_cannot_be_opened(machine):
    # The stand-in is /dev/zero by another name, in a /dev of the test's own.
    devices = machine.folder()
    (devices / "shm").mkdir()
    binds = [
        f"touch {devices}/{name} && mount --bind /dev/{real} {devices}/{name}"
        for name, real in (("null", "null"), ("urandom", "urandom"), ("nvidia0", "zero"))
    ]
    source = """
        import os
        def opens(path, flags):
            try: return os.open(path, flags) > 0
            except OSError: return False
        print([opens(f"/dev/{name}", flags) for name in ("nvidia0", "null") for flags in (0, 2)])
    """
    before = mounting(*binds, f"mount --rbind {devices} /dev")
    assert machine.prints(source, before=before) == "[False, False, True, True]"


def test_a_process_outside_gets_no_signal(machine):
    if tuple(map(int, platform.release().split(".")[:2])) < (6, 12):
        pytest.skip("Landlock keeps signals in from Linux 6.12")
    user = {"user": NOBODY} if machine.as_nobody else {}
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, **user) as bystander:
        process = machine.fit("import os, sys; os.kill(int(sys.argv[1]), 15)", bystander.pid)
        assert "PermissionError" in process.stderr
    assert bystander.returncode == 0


@only("layers", "landlock")
def test_the_terminal_and_redirected_output_work(machine):
    with open(log := machine.project / "log", "a") as file:
        ours, theirs = pty.openpty()
        job = machine.command("sh", "-c", "test -t 0 && test -t 2 && tty >> /dev/stdout")
        streams = {"stdin": theirs, "stdout": file, "stderr": theirs}
        subprocess.run(job, **streams, **machine.settings, timeout=TIMEOUT)
        os.close(ours), os.close(theirs)
    assert log.read_text().startswith("/dev/")


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
@only("layers-nobody" if IS_ROOT else "layers", "landlock")
def test_scratch_is_removed_after_ctrl_c_or_by_the_run_after_a_kill(machine, ending):
    job = machine.command("sh", "-c", "touch $TMPDIR/a; echo ready; exec sleep 60")
    how = {"stdout": subprocess.PIPE, "start_new_session": True}
    with subprocess.Popen(job, **how, **machine.settings) as process:
        assert process.stdout.readline() == b"ready\n"
        assert machine.scratch_folders()
        os.killpg(process.pid, ending)
    if ending == signal.SIGKILL:
        machine.prints("print(1)")
    assert not machine.scratch_folders()


@only("layers", "landlock")
def test_a_missing_command_is_not_found(machine):
    assert "not found" in call(*machine.command("no-such-command"), **machine.settings).stderr


@only("landlock")
def test_with_neither_namespaces_nor_landlock_the_script_is_not_started(machine):
    process = machine.fit("open('started', 'w')", before=forbidding(LANDLOCK))
    assert process.returncode == 2
    assert "Namespaces are not usable" in process.stderr and "Landlock" in process.stderr
    assert not (machine.project / "started").exists() and not machine.scratch_folders()


@only("landlock")
def test_a_device_cannot_be_opened_with_write(machine):
    process = machine.fit("print('started')", options=["--write", "/dev/null"])
    assert process.returncode == 2 and not process.stdout
    assert "devices stay closed" in process.stderr
