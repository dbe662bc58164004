"""Every test goes through the installed `oomless` command."""

import os
import sys
from pathlib import Path

import pytest
from limits import Confinement, why_not_confinable


def pytest_addoption(parser):
    parser.addoption(
        "--require-root", action="store_true", help="fail, not skip, without root or a browser"
    )
    parser.addoption("--repeat", type=int, default=1, help="run each fault this many times")


def pytest_generate_tests(metafunc):
    if "attempt" in metafunc.fixturenames:
        metafunc.parametrize("attempt", range(metafunc.config.getoption("--repeat")))


@pytest.fixture(autouse=True)
def _own_folders(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    # Thread pools take memory and threads by the core, and the limits here are fixed.
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "2")
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def confine(request):
    """Gives the command prefix that applies some limits. Those that need root may skip."""
    made = []

    def prefix(**limits):
        if why := why_not_confinable(limits):
            (pytest.fail if request.config.getoption("--require-root") else pytest.skip)(why)
        made.append(Confinement(**limits))
        return made[-1].prefix

    yield prefix
    for confinement in made:
        confinement.remove()
