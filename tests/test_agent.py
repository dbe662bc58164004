"""What the agent records, and that it changes nothing. These fail if torch moves a private name."""

import os
import sys
from pathlib import Path

import pytest
from helpers import call, run, script

TRAINS = """
    import torch
    from torch import nn
    from torch.utils.data import DataLoader, TensorDataset

    if __name__ == "__main__":
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(3, 9), nn.Dropout(), nn.Linear(9, 1))
        first = torch.optim.AdamW(model[0].parameters())
        second = torch.optim.SGD(model[2].parameters())
        data = TensorDataset(torch.randn(50, 3), torch.randn(50))
        for x, y in DataLoader(data, 4, True, num_workers=2, multiprocessing_context="%s"):
            (model(x) - y).square().mean().backward()
            first.step(), second.step(), second.step()
        for _ in range(2):
            model(torch.randn(7, 3)).sum().backward()
            first.step()
        torch.save(model, "model.pt")
"""


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_steps_batches_loader_and_versions_are_recorded_and_the_model_is_the_same(start_method):
    job = script(TRAINS % start_method)
    result = run("python", job)
    watched = Path("model.pt").read_bytes()
    assert call("python", job).stderr == result.process.stderr
    assert Path("model.pt").read_bytes() == watched

    assert result.report["steps"] == 15
    trainer, *others = sorted(result.processes, key=lambda process: -process["steps"])
    assert len(others) == 2
    shapes = [batch["shapes"] for batch in trainer["batches"]["recent"]]
    assert shapes[:13] == [[[4, 3], [4]]] * 12 + [[[2, 3], [2]]]
    assert shapes[-1] == [[7, 3]]
    (loader,) = trainer["loaders"]
    assert (loader["batch_size"], loader["workers"], loader["prefetch"]) == (4, 2, 2)
    assert trainer["versions"].keys() >= {"python", "torch"}


def test_the_users_own_sitecustomize_path_and_threads_are_as_they_were():
    Path("mine").mkdir()
    script("MARK = 'mine'", "mine/sitecustomize.py")
    job = script("""
        import sys, threading, torch
        print(sys.path, getattr(sys.modules.get("sitecustomize"), "MARK", None))
        print(threading.enumerate()[1:], sys.excepthook, sys.gettrace(), sys.getprofile())
    """)
    for environment in (os.environ, os.environ | {"PYTHONPATH": "mine"}):
        result = run("python", job, env=environment)
        assert result.process.stdout == call("python", job, env=environment).stdout
        assert result.report["steps"] == 0
    assert "mine\n" in result.process.stdout


def test_a_fork_sees_no_extra_thread_and_the_watching_goes_on_after_it():
    job = script("""
        import os, time
        counts = []
        os.register_at_fork(before=lambda: counts.append(len(os.listdir("/proc/self/task"))))
        import torch
        if os.fork() == 0:
            os._exit(0)
        print(counts)
        kept = []
        for _ in range(20):
            kept.append(torch.ones(2 << 20))
            time.sleep(0.05)
    """)
    result = run("python", job)
    assert result.process.stdout == call("python", job).stdout
    assert [holder["name"] for holder in result.processes[0]["holders"]] == ["kept"]


def test_an_old_torch_runs_unwatched_and_the_report_says_why():
    script("__version__ = '1.13.1'", "torch.py")
    result = run("python", script("import torch\nprint('fine')"))
    assert (result.process.stdout, result.process.stderr) == ("fine\n", "")
    assert result.report["steps"] is None
    assert "1.13.1" in result.report["assumptions"][0]


def test_a_torch_that_the_agent_does_not_understand_still_runs():
    script("__version__ = '9.0'", "torch.py")
    result = run("python", script("import torch\nprint('fine')"))
    assert (result.process.stdout, result.process.stderr, result.report["steps"]) == (
        "fine\n",
        "",
        None,
    )


def test_torch_compile_gets_no_graph_break_recompile_or_warning():
    job = script("""
        import torch
        graphs = []
        def backend(graph, inputs):
            graphs.append(len(graph.graph.nodes))
            return graph.forward
        net = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.ReLU())
        optimizer = torch.optim.Adam(net.parameters())
        model = torch.compile(net, backend=backend, fullgraph=True)
        compiled_step = torch.compile(optimizer.step, backend=backend)
        for step in range(8):
            model(torch.ones(2, 3)).sum().backward()
            optimizer.step() if step < 5 else compiled_step()
        torch.compile(lambda x: (net(x) * 2).sum().backward(), backend=backend)(torch.ones(2, 3))
        print(graphs, dict(torch._dynamo.utils.counters["graph_break"]))
    """)
    result, plain = run("python", job), call("python", job)
    assert (result.process.returncode, result.process.stdout) == (0, plain.stdout)
    assert len(result.process.stderr.splitlines()) == len(plain.stderr.splitlines())
    assert result.report["steps"] >= 5


def test_a_census_keeps_no_tensor_alive_and_runs_none_of_the_jobs_code():
    job = script("""
        import time, weakref, torch

        class Touchy(dict):
            def __len__(self): print("touched"); return 0
            def __iter__(self): print("touched"); return iter(())
            def __getattr__(self, name): print("touched"); raise AttributeError(name)

        def train():
            kept, touchy = [], Touchy(a=[1])
            for _ in range(40):
                passing = torch.ones(10)
                gone = weakref.ref(passing)
                kept.append(torch.ones(2 << 20))
                time.sleep(0.05)
                del passing
                assert gone() is None
        train()
    """)
    result = run("python", job)
    assert (result.process.returncode, result.process.stdout) == (0, "")
    assert [holder["name"] for holder in result.processes[0]["holders"]] == ["kept"]


@pytest.mark.skipif(sys.version_info < (3, 11), reason="3.10 raises with the original traceback")
def test_a_loaders_traceback_shows_nothing_of_the_agent():
    job = script("""
        from torch.utils.data import DataLoader
        next(iter(DataLoader([1], collate_fn=lambda rows: 1 / 0)))
    """)
    assert run("python", job).process.stderr.startswith(call("python", job).stderr)


def test_gpu_peaks_come_from_torchs_own_counters():
    job = script("""
        import torch
        torch.cuda.is_initialized, torch.cuda.device_count = lambda: True, lambda: 2
        torch.cuda.memory_stats_as_nested_dict = lambda device: {
            "allocated_bytes": {"all": {"peak": 100 + device}},
            "reserved_bytes": {"all": {"peak": 200 - device}},
        }
    """)
    assert run("python", job).report["gpu"] == {
        "peak_allocated_bytes": 101,
        "peak_reserved_bytes": 200,
    }
