"""`doctor`, and `run` after a death, in environments that are really broken."""

import json
import os
import shutil
import signal
import subprocess
import sys
import venv
from importlib import util
from pathlib import Path

import pytest
from helpers import JOBS, Run, call, explain, is_running, run, script, wait_for

# PyAV 12.3 has no wheel for Python 3.13. The next release leaks in the same way.
LEAKY_PYAV = "12.3.0" if sys.version_info < (3, 13) else "13.1.0"
TORCH_LIBRARIES = Path(util.find_spec("torch").origin).parent / "lib"
GARBAGE_SIZE = """
    void *_Znwm(unsigned long);
    __attribute__((constructor)) static void start(void) { _Znwm(1UL << 60); }
"""
OLD_SYMBOL = "void _ZN3c103OldEv(void); void use(void) { _ZN3c103OldEv(); }"


def doctor(*options, prefix=(), **variables):
    command = *prefix, "oomless", "doctor", "--json", "report.json", *options
    process = call(*command, env=os.environ | variables)
    print(process.stdout, process.stderr)
    return Run(process, json.loads(Path("report.json").read_text()))


def about(result, words):
    (finding,) = (it for it in result.report["findings"] if words in it["summary"])
    return finding


def said(finding):
    return " ".join(finding["evidence"])


def install(requirement, folder):
    where = "--python", sys.executable, "--target", folder
    result = call("uv", "pip", "install", "--no-deps", *where, requirement)
    assert result.returncode == 0, result.stderr
    return str(Path(folder).absolute())


def mend(finding):
    result = call("sh", "-c", finding["commands"][0])
    assert result.returncode == 0, result.stderr


def extension(name, source, file="_C.so", requires="torch"):
    """Installs a package in ./site whose library links libtorch."""
    Path("site", name).mkdir(parents=True, exist_ok=True)
    linked = f"-L{TORCH_LIBRARIES}", "-Wl,--no-as-needed", "-lc10", "-l:libstdc++.so.6"
    output = "-o", f"site/{name}/{file}"
    built = call("cc", "-shared", "-fPIC", *output, "-xc", "-", *linked, input=source)
    assert built.returncode == 0, built.stderr
    load = f"import ctypes, torch\nctypes.CDLL(__path__[0] + '/{file}')"
    script(load, f"site/{name}/__init__.py")
    info = Path("site", f"{name}-1.0.dist-info")
    info.mkdir(exist_ok=True)
    (info / "METADATA").write_text(f"Name: {name}\nVersion: 1.0\nRequires-Dist: {requires}\n")
    with (info / "RECORD").open("a") as record:
        record.write(f"{name}/{file},,\n")


@pytest.fixture
def bare():
    """An environment with nothing in it, not even oomless or pip."""
    venv.create("bare", symlinks=True)
    return str(Path("bare/bin/python").absolute())


def test_a_sound_environment_gets_no_finding():
    Path("tmp").mkdir()
    result = doctor(TMPDIR=os.path.abspath("tmp"))
    summaries = [finding["summary"] for finding in result.report["findings"]]
    # Where the peers bring torchcodec, whether it has an FFmpeg is up to the machine.
    assert [summary for summary in summaries if "FFmpeg" not in summary] == []
    assert (result.process.returncode, result.report["reason"]) == (len(summaries), None)
    checked = " ".join(result.report["checked"])
    assert all(words in checked for words in ("torchvision", "left no thread", "/dev/shm"))
    assert list(Path("tmp").glob("oomless*")) == []


def test_a_torchcodec_for_another_torch_is_named_by_doctor_and_run_and_mended():
    folder = install("torchcodec==0.2.1", "it's $(here)")
    # It takes longer to import than all the rest.
    script("raise ImportError('left out')", f"{folder}/torchvision.py")
    result = doctor(PYTHONPATH=folder)
    finding = about(result, "torchcodec 0.2.1 was built for another torch")
    assert (result.process.returncode, finding["cause"]) == (1, "abi-mismatch")
    assert "is for torch 2.6" in said(finding)
    assert f"{finding['commands'][0]}\n" in result.process.stdout

    # The path is the job's own doing.
    died = run("python", "-c", f"import sys; sys.path.insert(0, {folder!r})\nimport torchcodec")
    assert died.finding["summary"] == finding["summary"]
    assert died.finding["commands"][0] == finding["commands"][0]
    assert explain(died.report["record"]) == died.report

    mend(finding)
    findings = doctor(PYTHONPATH=folder).report["findings"]
    summaries = [it["summary"] for it in findings if "torchcodec" in it["summary"]]
    assert all("finds no FFmpeg" in summary for summary in summaries)


def test_a_leaky_pyav_under_a_thread_limit_is_named_by_doctor_and_run_and_mended(bare, confine):
    folder = install(f"av=={LEAKY_PYAV}", "site")
    limited = confine(pids=48 + 4 * os.cpu_count())
    result = doctor("--python", bare, prefix=limited, PYTHONPATH=folder)
    assert (result.process.returncode, len(result.report["findings"])) == (1, 1)
    assert (result.finding["cause"], result.finding["pattern"]) == ("decoder-exhaustion", "leak")

    job = bare, JOBS / "closed_decoders.py"
    options = {"prefix": limited, "env": os.environ | {"PYTHONPATH": folder}}
    died = run(*job, **options)
    assert died.finding["cause"] == "decoder-exhaustion"
    assert f"PyAV {LEAKY_PYAV}" in said(died.finding)
    assert died.finding["commands"] == result.finding["commands"]
    assert explain(died.report["record"]) == died.report

    mend(died.finding)
    assert doctor("--python", bare, prefix=limited, PYTHONPATH=folder).process.returncode == 0
    assert run(*job, **options).process.returncode == 0


def test_a_crash_a_hang_a_missing_symbol_and_a_card_without_kernels_are_each_found():
    extension("garbage", GARBAGE_SIZE)
    extension("stale", OLD_SYMBOL)
    extension("pinned", "int fine;", requires="torch (==2.1.0)")
    extension("twins", OLD_SYMBOL, "ops_sm80.so")
    extension("twins", "int fine;", "ops_sm90.so")
    extension("choosy", OLD_SYMBOL, "addon_torch24.so")
    extension("aloof", "void sibling(void); void use(void) { sibling(); }")
    Path("site/damaged-1.dist-info").mkdir()
    Path("site/damaged-1.dist-info/RECORD").write_bytes(b"\xff\xfe")
    script("import time; time.sleep(600)", "site/torchaudio.py")
    Path("site/torchvision").mkdir()
    script("__version__ = '9.0'", "site/torchvision/__init__.py")
    crashes_in_a_worker = """
        import ctypes, torch
        def nms(*_):
            if torch.utils.data.get_worker_info():
                ctypes.string_at(0)
            return torch.tensor([0, 2])
    """
    script(crashes_in_a_worker, "site/torchvision/ops.py")
    source = Path(__file__).parent / "mock_nvml.c"
    assert call("cc", "-shared", "-fPIC", "-o", "libnvidia-ml.so.1", source).returncode == 0

    result = doctor("--timeout", "5", PYTHONPATH="site", LD_LIBRARY_PATH=os.getcwd())
    assert "std::bad_alloc" in said(about(result, "garbage 1.0"))
    assert "undefined symbol: _ZN3c103OldEv" in said(about(result, "stale 1.0"))
    assert "--no-build-isolation" in about(result, "stale 1.0")["commands"][0]
    assert about(result, "pinned 1.0")["confidence"] == "medium"
    assert "did not end" in said(about(result, "torchaudio"))
    assert "In a DataLoader worker" in said(about(result, "torchvision 9.0"))
    assert "sm_35" in said(about(result, "has no kernels for GPU 0"))
    assert "70.0 GiB held by process 1" in said(about(result, "holds most of GPU 0"))
    assert "twins 1.0 (loaded 1 of 2)" in result.report["checked"]
    blamed = " ".join(finding["summary"] for finding in result.report["findings"])
    assert "aloof" not in blamed and "choosy" not in blamed


def test_a_bad_alloc_is_traced_to_an_extension_that_no_table_lists():
    extension("garbage", GARBAGE_SIZE)
    extension("stale", OLD_SYMBOL)
    # Neither the line nor the message names it.
    job = script("import sys\nsys.path.insert(0, 'site')\n__import__('gar' + 'bage')")
    died = run("python", job)
    assert (died.finding["cause"], died.finding["confidence"]) == ("abi-mismatch", "high")
    assert died.finding["summary"].startswith("garbage 1.0 does not work with torch")
    shutil.rmtree("site")
    assert explain(died.report["record"]) == died.report


def test_a_faulty_package_that_the_job_never_loaded_is_not_blamed_for_its_crash(bare):
    Path("site/torchcodec-0.2.1.dist-info").mkdir(parents=True)
    Path("site/torchcodec-0.2.1.dist-info/METADATA").write_text("Version: 0.2.1")
    script("", "site/torchcodec.py")
    script("__version__ = '2.4.0'", "site/torch.py")
    options = {"env": os.environ | {"PYTHONPATH": "site"}}
    died = run(bare, "-c", "import ctypes; ctypes.string_at(0)", **options)
    assert died.finding["cause"] == "not-memory"
    assert [it["name"] for it in died.last("checkup")["packages"]] == ["torch", "torchcodec"]
    for ending in ("pass", "raise ValueError"):
        assert not any("checkup" in it for it in run(bare, "-c", ending, **options).events)


def test_limits_that_no_training_fits_are_each_found(bare, confine):
    prefix = confine(memory=256, pids=12, shm=64, nofile=128)
    result = doctor("--python", "bare", prefix=prefix)
    causes = {finding["cause"] for finding in result.report["findings"]}
    assert causes == {"host-oom-kill", "thread-limit", "shm-exhausted", "fd-exhausted"}
    remount = about(result, "/dev/shm")["commands"][0]
    mended = *confine(shm=64), "sh", "-c", f'{remount} && "$@"', "sh"
    assert doctor("--python", bare, prefix=mended).process.returncode == 0


def test_soft_limits_are_mended_by_the_commands_given(bare):
    def after(*commands):
        shell = "bash", "-c", " && ".join([*commands, '"$@"']), "bash"
        return doctor("--python", bare, prefix=shell)

    low = "ulimit -S -n 100 -d 900000"
    findings = after(low).report["findings"]
    assert {finding["cause"] for finding in findings} == {"fd-exhausted", "host-alloc-failed"}
    assert after(low, *(it["commands"][0] for it in findings)).process.returncode == 0
    assert "torch" in after("ulimit -S -n 1024").report["not_there"]


@pytest.mark.parametrize(
    ("python", "words"), [("nowhere/python", "cannot be run"), ("/bin/true", "did not answer")]
)
def test_what_is_no_python_cannot_be_checked(python, words):
    result = doctor("--python", python)
    assert (result.process.returncode, result.report["findings"]) == (2, [])
    assert python in result.report["reason"] and words in result.report["reason"]


def test_ctrl_c_ends_the_probes_too(bare):
    hangs = """
        import os, time
        with open("started", "w") as file:
            file.write(str(os.getpid()))
        time.sleep(600)
    """
    script(hangs, "torch.py")
    command = ["oomless", "doctor", "--python", bare]
    with subprocess.Popen(command, env=os.environ | {"PYTHONPATH": os.getcwd()}) as process:
        pid = wait_for(lambda: Path("started").exists() and Path("started").read_text())
        process.send_signal(signal.SIGINT)
        assert process.wait(10) == 2
    wait_for(lambda: not is_running(pid))
