"""`oomless run --restarts`."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import JOBS, Run, call, explain, is_running, script, wait_for

SAVED = Path(__file__).parent.parent / "crates/watch/tests/checkpoints"
ZIP, TENSORS = (SAVED / "zip").read_bytes(), (SAVED / "safetensors").read_bytes()
FRAGMENTED = (
    "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total "
    "capacity of 24.00 GiB of which 1.00 GiB is free. Of the allocated memory 14.00 GiB is "
    "allocated by PyTorch, and 8.50 GiB is reserved by PyTorch but unallocated."
)


def restarting(*command, restarts=3, glob="out/*", resume="{}", prefix=()):
    options = ["--restarts", restarts, "--checkpoints", glob, "--resume-with", resume]
    process = call(*prefix, "oomless", "run", *options, "--json", "report.json", "--", *command)
    print(process.stdout, process.stderr)
    return Run(process, json.loads(Path("report.json").read_text()))


def shell(source):
    return ["sh", "-c", source, "sh"]


def write(files):
    """Each is a second newer than the one before."""
    for time, (name, content) in enumerate(files.items()):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content)
        os.utime(name, (1e9 + time, 1e9 + time))


def killed_after_saving(**options):
    """The job puts what is in `new` into `out` and is killed. Then it prints its arguments."""
    Path("new").mkdir(exist_ok=True)
    first = "mkdir -p out; cp -a new/. out; rm -r new; kill -9 $$"
    run = restarting(*shell(f'if [ -d new ]; then {first}; fi; printf "%s\\n" "$@"'), **options)
    assert (run.process.returncode, run.report["restarts"]) == (0, 1)
    return run


def chosen(**options):
    path = killed_after_saving(**options).process.stdout.strip()
    return os.path.relpath(path, "out") if path else None


@pytest.mark.parametrize(
    ("names", "newest"),
    [
        (["step-10", "step-9"], "step-10"),
        (["loss=0.2-step=10.ckpt", "loss=0.9-step=9.ckpt"], "loss=0.2-step=10.ckpt"),
        (["best-0.9.pt", "best-0.2.pt"], "best-0.2.pt"),
        (["step-9", "last.ckpt"], "last.ckpt"),
        (["best.ckpt", "step-9"], "step-9"),
        (["step-9", "step-10.tmp"], "step-9"),
    ],
)
def test_numbers_order_a_series_and_time_orders_the_rest(names, newest):
    write({f"new/{name}": ZIP for name in names})
    assert chosen() == newest


def test_a_link_that_lags_and_a_log_that_is_newer_are_not_taken():
    write({"new/9/model": ZIP, "new/10/model": ZIP, "new/train.log": b"step 11 loss 0.3\n"})
    Path("new/last").symlink_to("9")
    Path("new/broken").symlink_to("8")
    os.mkfifo("new/pipe")
    assert chosen() == "10"


@pytest.mark.parametrize("kind", ["zip", "legacy", "safetensors", "pickle"])
def test_a_file_that_was_cut_off_is_passed_over_aloud_and_left_as_it_is(kind):
    whole = (SAVED / kind).read_bytes()
    files = {"step-1": whole, "step-2": whole[:-1], "step-3": b""}
    write({f"new/{name}": content for name, content in files.items()})
    run = killed_after_saving()
    assert run.process.stdout.strip() == str(Path("out/step-1").absolute())
    assert "passed over out/step-2" in run.process.stderr
    assert {path.name: path.read_bytes() for path in Path("out").iterdir()} == files


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """The name of each kind of folder, and its files in the order in which they are written."""
    root = tmp_path_factory.mktemp("folders")
    process = call(sys.executable, JOBS / "saves_folders.py", cwd=root)
    assert process.returncode == 0, process.stderr

    def read(folder, last):
        paths = sorted((root / folder).iterdir(), key=lambda path: path.stat().st_mtime_ns)
        assert paths[-1].stat().st_mtime_ns == (root / folder / last).stat().st_mtime_ns
        paths.sort(key=lambda path: path.name == last)
        return {path.name: path.read_bytes() for path in paths}

    distributed = read("distributed", ".metadata")
    lerobot = {
        "pretrained_model/config.json": b"{}",
        "pretrained_model/model.safetensors": TENSORS,
        "pretrained_model/train_config.json": b'{"scheduler": {"type": "cosine"}}',
        "training_state/training_step.json": b'{"step": 1}',
        "training_state/rng_state.safetensors": TENSORS,
        "training_state/scheduler_state.json": b"{}",
        "training_state/optimizer_state.safetensors": TENSORS,
        "training_state/optimizer_param_groups.json": b"[]",
    }
    return {
        "checkpoint-1": read("trainer/checkpoint-1", "trainer_state.json"),
        "sharded": read("sharded", "model.safetensors.index.json"),
        "distributed": distributed,
        "step=1.ckpt": distributed | {"meta.pt": ZIP},
        "000001": lerobot,
    }


@pytest.mark.parametrize(
    "name", ["checkpoint-1", "sharded", "distributed", "step=1.ckpt", "000001"]
)
def test_a_folder_is_whole_only_when_its_last_file_is(folders, name):
    def is_taken(files):
        shutil.rmtree("out", ignore_errors=True)
        for path, content in files:
            write({f"new/{name}/{path}": content})
        return chosen() == name

    files = list(folders[name].items())
    assert is_taken(files)
    for count, (path, content) in enumerate(files):
        assert not is_taken([*files[:count], (path, content[: len(content) // 2])]), path
        assert not is_taken([*files[:count], (f"{path}.tmp", content)]), path
        assert not is_taken(files[:count]), path


def test_a_script_that_saves_only_its_model_is_not_held_to_a_trainers_files():
    write({f"new/checkpoint-{step}/model.safetensors": TENSORS for step in (1, 2)})
    assert chosen() == "checkpoint-2"


@pytest.mark.parametrize(("name", "taken"), [("step-3.h5", True), ("rank0.log", False)])
def test_an_unknown_format_is_trusted_only_under_a_checkpoints_name(name, taken):
    write({f"new/{name}": b"something else entirely"})
    assert (chosen() == name) == taken


def test_a_folder_that_was_being_saved_over_is_passed_over(folders):
    for path, content in folders["checkpoint-1"].items():
        write({f"new/checkpoint-1/{path}": content})
    Path("new/checkpoint-1/model.safetensors").touch()
    assert chosen() is None


def test_a_folder_of_the_jobs_own_layout_must_have_what_the_one_before_has():
    write({"new/1/model": ZIP, "new/1/optimizer": ZIP, "new/2/model": ZIP})
    assert chosen() == "1"


@pytest.mark.parametrize(
    ("own", "newest"),
    [({"new/step-5": ZIP}, "step-5"), ({"new/step-5": ZIP[:99]}, None), ({}, "step-900")],
)
def test_an_older_runs_checkpoints_give_way_to_this_runs(own, newest):
    write({"out/step-900": ZIP} | own)
    assert chosen() == newest


def test_the_path_is_absolute_and_stays_one_argument():
    name = "a b'\"$(touch run) {} *-1"
    write({f"new/{name}": ZIP})
    run = killed_after_saving(resume="--from={}/config.json 'two words' $HOME {}")
    path = Path("out", name).absolute()
    arguments = [f"--from={path}/config.json", "two words", "$HOME", str(path)]
    assert run.process.stdout.splitlines() == arguments
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--checkpoints|x", "--restarts"),
        ("--restarts|1|--resume-with|{}", "--checkpoints"),
        ("--restarts|1|--checkpoints|x[", "--checkpoints"),
        ("--restarts|1|--checkpoints|x|--resume-with|--resume", "no {}"),
        ("--restarts|1|--checkpoints|x|--resume-with|'{}", "quote"),
        ("--restarts|1|--checkpoints|x|--resume-with|{}", '"$@"'),
    ],
)
def test_options_that_make_no_sense_are_refused_before_the_job_starts(options, words):
    process = call("oomless", "run", *options.split("|"), "--", "sh", "-c", "touch ran")
    assert (process.returncode, Path("ran").exists()) == (2, False)
    assert words in process.stderr


@pytest.mark.parametrize(
    ("source", "status", "restarts", "why"),
    [
        ("exit 3", 3, 0, "did not die of memory"),
        ("kill -TERM $$", -15, 0, "did not die of memory"),
        ("echo MemoryError >&2; exit 1", 1, 1, "same way again"),
        (f"mkdir -p out; cp {SAVED}/zip out/$$; kill -9 $$", -9, 3, "used up"),
    ],
    ids=["error", "terminated", "repeat", "used up"],
)
def test_it_says_why_it_gave_up_and_exits_as_the_last_attempt_did(source, status, restarts, why):
    run = restarting(*shell(source))
    assert (run.process.returncode, run.report["restarts"]) == (status, restarts)
    assert why in run.report["not_restarted"]
    assert explain(run.report["record"]) == run.report


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_job_that_was_asked_to_stop_is_not_restarted_however_it_dies(stop):
    job = shell("trap 'kill -9 $$' INT TERM; echo >> started; while :; do sleep 0.02; done")
    with subprocess.Popen(["oomless", "run", "--restarts", "3", "--", *job]) as process:
        wait_for(Path("started").exists)
        process.send_signal(stop)
        assert process.wait(30) == -9
    assert Path("started").read_text() == "\n"


def test_the_old_tree_is_gone_before_the_new_one_starts():
    stubborn = "setsid sh -c 'trap \"\" TERM; echo $$ > pid; exec sleep 99' &"
    first = f"{stubborn} until [ -s pid ]; do sleep 0.01; done; kill -9 $$"
    run = restarting(*shell(f"[ -e pid ] || {{ {first}; }}; [ ! -e /proc/$(cat pid) ]"))
    assert (run.process.returncode, run.report["restarts"]) == (0, 1)
    assert not is_running(int(Path("pid").read_text()))


@pytest.mark.parametrize(("bad", "status"), [(["2"], 0), (["2", "1"], 1)])
def test_a_checkpoint_that_will_not_load_is_given_up_for_the_one_before_once(bad, status):
    write({f"new/{step}": ZIP for step in range(3)})
    job = script(f"""
        import os, pickle, sys
        if os.path.exists("new"):
            os.rename("new", "out")
            os.kill(os.getpid(), 9)
        if os.path.basename(sys.argv[1]) in {bad}:
            raise pickle.UnpicklingError("invalid load key")
    """)
    run = restarting(sys.executable, job, restarts=9)
    assert run.process.returncode == status
    assert [Path(each["checkpoint"]).name for each in run.report["restart_history"]] == ["2", "1"]


def test_fragmentation_adds_expandable_segments_once(monkeypatch):
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", "max_split_size_mb:64")
    run = restarting(*shell(f"env | grep ALLOC_CONF; echo '{FRAGMENTED}' >&2; exit 1"))
    given = "PYTORCH_ALLOC_CONF=max_split_size_mb:64"
    assert run.process.stdout.split() == [given, f"{given},expandable_segments:True"]
    assert f"set {given},expandable_segments:True" in run.process.stderr


def test_the_descriptor_limit_is_the_callers_until_it_is_what_ran_out():
    job = script("""
        import os, resource
        print(resource.getrlimit(resource.RLIMIT_NOFILE)[0], flush=True)
        if not os.path.exists("killed"):
            os.mkdir("killed")
            os.kill(os.getpid(), 9)
        files = [open(__file__) for _ in range(200)]
    """)
    limits = shell('ulimit -Sn 100; ulimit -Hn 999; exec "$@"')
    run = restarting(sys.executable, job, prefix=limits)
    assert (run.process.returncode, run.process.stdout.split()) == (0, ["100", "100", "999"])
    assert "from 100 to 999" in run.report["restart_history"][1]["remedy"]
    assert (run.finding["cause"], run.finding["survived"]) == ("fd-exhausted", True)


def test_a_rank_that_is_killed_under_torchrun_restarts_the_job():
    job = script("""
        import os, time
        if os.environ["RANK"] == "1" and not os.path.exists("killed"):
            os.mkdir("killed")
            os.kill(os.getpid(), 9)
        time.sleep(0.5)
    """)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    run = restarting(*torchrun, "--local-addr=127.0.0.1", "--nproc-per-node=2", job)
    assert (run.process.returncode, run.report["restarts"]) == (0, 1)


def test_a_job_that_stalls_at_its_limit_is_ended_and_restarted(confine):
    job = script("""
        import mmap, os, sys, time
        if os.path.exists("pages"):
            sys.exit()
        with open("pages", "w+b", buffering=0) as file:
            file.write(b"x" * 4096)
            os.fsync(file.fileno())
            held = b"x" * (940 << 20)
            while True:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
                with mmap.mmap(file.fileno(), 0) as page:
                    page[0]
                time.sleep(0.001)
    """)
    run = restarting(sys.executable, job, prefix=confine(memory=1024))
    assert (run.process.returncode, run.report["restarts"]) == (0, 1)
    assert "stalled" in run.finding["summary"]


def test_a_job_killed_at_50_random_moments_ends_as_an_unbroken_one():
    job = [sys.executable, "-S", JOBS / "killed_at_random.py"]
    run = restarting(*job, 50, restarts=50)
    assert (run.process.returncode, run.report["restarts"]) == (0, 50)
    assert sum(bool(each["passed_over"]) for each in run.report["restart_history"]) > 10
    assert run.process.stdout == call(*job, 0).stdout


def test_a_leaking_job_reaches_its_last_step_with_the_same_weights(confine):
    job = [sys.executable, JOBS / "resumable.py"]
    run = restarting(
        *job, "--leak=6", restarts=9, resume="--resume {}", prefix=confine(memory=1024)
    )
    assert run.process.returncode == 0
    assert (run.finding["cause"], run.finding["pattern"]) == ("host-oom-kill", "leak")
    assert "the job ended well" in run.process.stderr
    assert explain(run.report["record"]) == run.report
    assert run.process.stdout == call(*job).stdout
