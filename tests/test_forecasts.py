"""Jobs that are told what will run out, while there is still time."""

import json
import re
import subprocess
from pathlib import Path

import pytest
from helpers import JOBS, blamed_line, fit, run, script, wait_for

LOOP = """
    import time, torch
    weight = torch.zeros(4, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=0.1)
    kept = []
    for step in range({steps}):
        weight.sum().backward()
        optimizer.step()
        if step < {leaking}:
            kept.append(open("/dev/null") or "hunter2-HUNTER2")
        time.sleep(0.02)
"""


def spoken(output):
    return re.findall(r"^oomless: (.*(?:will reach|withdrawn).*)", output, re.MULTILINE)


def forecast_step(line):
    return int(re.search(r"near step ([\d,]+),", line)[1].replace(",", ""))


@pytest.mark.parametrize(
    ("job", "limits", "what"),
    [
        ("leak_loss.py", {"memory": 1024}, "host memory"),
        ("fd_leak.py", {"nofile": 128}, "descriptors"),
        ("decoder_threads.py", {"pids": 128}, "threads"),
    ],
    ids=["memory", "descriptors", "threads"],
)
def test_a_leak_is_forecast_in_its_first_half_with_its_step_and_line(
    job, limits, what, confine, attempt
):
    # Each step prints, so the output shows when the forecast came.
    source = (JOBS / job).read_text()
    script(re.sub(r"step % \d+ == 0", "True", source), job)
    command = [*confine(**limits), "oomless", "run", "--json", "report.json", "--", "python", job]
    report, output = Path("report.json"), Path("output.txt")
    with output.open("w") as file:
        process = subprocess.Popen(command, stdout=file, stderr=file)
    # At its limit it may stall, and is then reported while it still runs.
    wait_for(lambda: report.exists() and report.read_text().endswith("}\n"))
    process.terminate()
    process.wait()

    death = json.loads(report.read_text())["steps"]
    before, _, after = output.read_text().partition(f"oomless: {what} will reach")
    line = after.partition("\n")[0]
    assert f"Suspect {job}:{blamed_line(job)}:" in line, output.read_text()
    assert forecast_step(line) == pytest.approx(death, rel=0.2)
    assert before.count("step ") < death / 2
    assert len(spoken(output.read_text())) == 1


def test_a_rise_that_levels_off_is_withdrawn_and_leaves_no_finding(confine):
    result = run("python", script(LOOP.format(steps=300, leaking=100)), prefix=confine(nofile=200))
    forecast, withdrawal = spoken(result.process.stderr)
    assert forecast.startswith("descriptors will reach their limit near step")
    assert withdrawal == "descriptors have stopped rising, so that forecast is withdrawn"
    assert (result.process.returncode, result.report["findings"]) == (0, [])


def test_a_job_that_ends_well_while_leaking_is_told_and_no_secret_is(confine, monkeypatch):
    monkeypatch.setenv("API_TOKEN", "hunter2-HUNTER2")
    result = run("python", script(LOOP.format(steps=130, leaking=130)), prefix=confine(nofile=200))
    assert result.process.returncode == 0
    assert (result.finding["cause"], result.finding["pattern"]) == ("fd-exhausted", "leak")
    assert result.finding["figures"]["limit_step"] == pytest.approx(195, rel=0.2)
    assert 'kept.append(open("/dev/null") or "***")' in spoken(result.process.stderr)[0]
    assert "hunter2" not in result.process.stderr


def test_without_the_agent_the_forecast_is_a_time(confine):
    job = script("""
        import time
        kept = []
        while True:
            kept.append(open("/dev/null"))
            time.sleep(0.04)
    """)
    (line,) = spoken(run("python", job, prefix=confine(nofile=160)).process.stderr)
    assert re.match(r"descriptors will reach their limit in about \d+ seconds? \(", line)


def test_a_leak_on_the_gpu_is_forecast_and_then_explained():
    job = JOBS / "gpu_leak.py"
    inner = ["oomless", "run", "--json", "-", "--", "python", job]
    result = fit(*inner, gpu="1.5GiB", options=["--steps", 1000])
    report = json.loads(result.process.stdout.splitlines()[0])
    line = spoken(result.process.stderr)[0]
    assert line.startswith("GPU memory") and f"gpu_leak.py:{blamed_line(job)}:" in line
    assert forecast_step(line) == pytest.approx(report["steps"], rel=0.2)
    finding = report["findings"][0]
    assert (finding["pattern"], finding["location"]["line"]) == ("leak", blamed_line(job))
