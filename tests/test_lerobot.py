"""LeRobotLoader and `oomless lerobot-train` against the real LeRobot."""

import json
import os
import re
import sys
from pathlib import Path

import lerobot_python
import pytest
from helpers import JOBS, call, script

SERVED = "oomless: loading with"
DECLINED = "oomless: using LeRobot's own loader, because"
TRAIN = [
    "--dataset.repo_id=local/test",
    "--policy.type=act",
    "--policy.device=cpu",
    "--policy.push_to_hub=false",
    "--policy.pretrained_backbone_weights=null",
    "--policy.chunk_size=4",
    "--policy.n_action_steps=4",
    "--policy.dim_model=16",
    "--policy.n_heads=2",
    "--policy.dim_feedforward=16",
    "--policy.n_encoder_layers=1",
    "--policy.n_vae_encoder_layers=1",
    "--trackio.enable=false",
    "--dataloader_multiprocessing_context=fork",
    "--batch_size=3",
]
TINY = "--policy.vision_backbone=resnet_tiny"


def offline(**more):
    quiet = {"HF_HUB_OFFLINE": "1", "HF_HOME": "hub", "SVT_LOG": "0", "OMP_NUM_THREADS": "1"}
    environment = os.environ | quiet | more
    # Without bytecode, each process would compile LeRobot and its libraries again.
    if lerobot_python.FOLDER.exists():
        environment.pop("PYTHONDONTWRITEBYTECODE", None)
    return environment


@pytest.fixture(scope="module")
def python():
    return lerobot_python.python()


@pytest.fixture(scope="module")
def compared(python, tmp_path_factory):
    folder = tmp_path_factory.mktemp("lerobot")
    job = python, JOBS / "lerobot_batches.py", folder / "plain", folder / "rich"
    return folder / "plain", call(*job, cwd=folder, env=offline())


def test_batches_equal_lerobots_with_windows_images_depth_language_and_transforms(compared):
    _, process = compared
    assert process.returncode == 0, process.stderr
    assert process.stdout.count("keys are equal") == 3


def train(launcher, root, runs):
    runs = {
        name: [f"--output_dir=SIDE/{name}", *more]
        + ([] if "--resume=true" in more else [*TRAIN, TINY, f"--dataset.root={root}"])
        for name, more in runs.items()
    }
    process = call(*launcher, JOBS / "lerobot_losses.py", json.dumps(runs), env=offline())
    assert process.returncode == 0, process.stderr
    assert (process.stderr.count(SERVED), process.stderr.count(DECLINED)) == (len(runs), 0)
    ranks = [json.loads(path.read_text()) for path in sorted(Path().glob("losses-*.json"))]
    for losses in ranks:
        assert losses["ours"] == losses["theirs"]
    return [losses["ours"] for losses in ranks], process.stderr


def test_training_gives_the_same_losses_resumed_augmented_and_evaluated(python, compared):
    checkpoint = "SIDE/whole/checkpoints/000015/pretrained_model/train_config.json"
    runs = {
        "whole": ["--steps=20", "--save_freq=15", "--num_workers=0"],
        "resumed": ["--resume=true", f"--config_path={checkpoint}", "--save_checkpoint=false"],
        "augmented": [
            *["--steps=7", "--save_checkpoint=false", "--num_workers=2"],
            *[
                "--dataset.image_transforms.enable=true",
                "--dataset.image_transforms.backend=dataloader",
            ],
            *["--dataset.episodes=[0,2]", "--dataset.eval_split=0.5", "--eval_steps=7"],
            "--max_eval_samples=5",
        ],
    }
    (losses,), log = train([python], compared[0], runs)
    assert len({loss for _, loss in losses["whole"]}) == 20
    assert losses["resumed"] == losses["whole"][15:]
    theirs, ours = re.findall(r"eval_loss=(\S+)", log)
    assert theirs == ours


def test_two_ranks_give_the_same_losses(python, compared):
    launcher = python, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"
    runs = {"whole": ["--steps=7", "--save_checkpoint=false", "--num_workers=0"]}
    (one, other), _ = train(launcher, compared[0], runs)
    assert len(one["whole"]) == 7
    assert not {*one["whole"][0][0]} & {*other["whole"][0][0]}


def test_the_command_trains_under_run_and_its_batches_are_seen(python, compared):
    command = python.with_name("oomless")
    arguments = *TRAIN, f"--dataset.root={compared[0]}", "--steps=1", "--save_checkpoint=false"
    watched = command, "run", "--json", "-", "--", command, "lerobot-train"
    process = call(*watched, "--oomless.memory", "80MiB", *arguments, env=offline())
    assert process.returncode == 0, process.stderr
    assert f"{SERVED} " in process.stderr and "in 80 MiB" in process.stderr
    report = json.loads(process.stdout)
    assert report["steps"] == 1
    assert "[3,4,3]" in Path(report["record"]).read_text()


@pytest.fixture
def other_lerobot():
    """A lerobot whose program makes a loader for a stream, and prints its arguments."""

    def install(version):
        for folder in "bin", "site/lerobot/scripts", "site/lerobot-0.dist-info":
            Path(folder).mkdir(parents=True)
        Path("site/lerobot-0.dist-info/METADATA").write_text(f"Name: lerobot\nVersion: {version}\n")
        Path("site/lerobot-0.dist-info/entry_points.txt").write_text(
            "[console_scripts]\nlerobot-train = lerobot.scripts.lerobot_train:main\n"
        )
        Path("site/lerobot/__init__.py").touch()
        program = """
            import sys

            def make_dataloaders():
                from torch.utils.data import ChainDataset, DataLoader
                return DataLoader(ChainDataset([])), None

            def main():
                if "--stream" in sys.argv:
                    make_dataloaders()
                print(sys.argv[1:])
                sys.exit(3)
        """
        script(program, "site/lerobot/scripts/lerobot_train.py")
        Path("bin/lerobot-train").write_text(f"#!{sys.executable}\n")
        Path("bin/oomless").write_bytes(Path(sys.executable).with_name("oomless").read_bytes())
        Path("bin/oomless").chmod(0o755)
        return offline(PYTHONPATH=os.path.abspath("site"))

    return install


@pytest.mark.parametrize(
    "command", [["bin/oomless"], [sys.executable, "-m", "oomless"], [sys.executable, "bin/oomless"]]
)
def test_an_unknown_lerobot_runs_as_it_is_however_a_launcher_starts_us(other_lerobot, command):
    environment = other_lerobot("9.0.0")
    if command[1:] == ["bin/oomless"] and b"\0.symtab\0" in Path("bin/oomless").read_bytes():
        pytest.skip("Python can run only a stripped build")
    arguments = ["--a.b=c d", "--json", "-", "--", "--version"]
    process = call(*command, "lerobot-train", "--oomless.threads=1", *arguments, env=environment)
    assert process.stderr == f"{DECLINED} it does not know lerobot 9.0.0, only 0.7\n"
    assert (process.returncode, process.stdout) == (3, f"{arguments}\n")


def test_a_streamed_dataset_goes_to_lerobots_loader_with_one_line(other_lerobot):
    process = call("bin/oomless", "lerobot-train", "--stream", env=other_lerobot("0.7.1"))
    assert (process.returncode, process.stderr) == (3, f"{DECLINED} the dataset is streamed\n")
