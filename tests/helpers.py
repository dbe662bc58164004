import json
import subprocess
import textwrap
import time
from dataclasses import dataclass
from pathlib import Path

JOBS = Path(__file__).parent / "jobs"
WORKLOADS = Path(__file__).parent / "workloads"
TIMEOUT = 180


@dataclass
class Run:
    process: subprocess.CompletedProcess
    report: dict

    @property
    def finding(self):
        return self.report["findings"][0]

    @property
    def verdict(self):
        """Its exit status and `fits`, after its text has been shown for a failing test."""
        print(self.process.stdout, self.process.stderr)
        return self.process.returncode, self.report["fits"]

    @property
    def peak(self):
        return self.report["gpu"]["peak_allocated_bytes"]

    def assumed(self, *words):
        return any(all(word in text for word in words) for text in self.report["assumptions"])

    @property
    def events(self):
        return events(self.report["record"])

    def last(self, kind):
        return [event[kind] for event in self.events if kind in event][-1]

    @property
    def processes(self):
        found = {
            event["process"]["pid"]: event["process"] for event in self.events if "process" in event
        }
        return list(found.values())


def events(record):
    return [json.loads(line) for line in Path(record).read_text().splitlines()]


def call(*command, **options):
    options = {"capture_output": True, "text": True, "timeout": TIMEOUT} | options
    return subprocess.run(list(map(str, command)), **options)


def run(*command, prefix=(), options=(), **more):
    verb = ["oomless", "run", *options, "--json", "report.json"]
    process = call(*prefix, *verb, "--", *command, **more)
    return Run(process, json.loads(Path("report.json").read_text()))


def fit(*command, gpu="8GiB", options=(), prefix=(), **more):
    verb = ["oomless", "fit", "--gpu", gpu, *options, "--json", "report.json"]
    process = call(*prefix, *verb, "--", *command, **more)
    return Run(process, json.loads(Path("report.json").read_text()))


def explain(*arguments, **options):
    process = call("oomless", "explain", "--json", "-", *arguments, **options)
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


def script(source, name="job.py"):
    Path(name).write_text(textwrap.dedent(source).lstrip())
    return name


def blamed_line(path):
    lines = Path(path).read_text().splitlines()
    return next((number for number, line in enumerate(lines, 1) if "# blamed" in line), None)


def wait_for(condition):
    deadline = time.monotonic() + TIMEOUT
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return result


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False
