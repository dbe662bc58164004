"""Writes datasets with LeRobot's own writer, and compares its batches with LeRobotLoader's."""

import json
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from lerobot.datasets import EpisodeAwareSampler, LeRobotDataset
from lerobot.datasets.language import (
    language_events_arrow_type,
    language_feature_info,
    language_persistent_arrow_type,
)
from lerobot.utils.collate import lerobot_collate_fn
from oomless import LeRobotLoader
from torch.utils.data import DataLoader
from torchvision.transforms import v2

FPS, SIZE, LENGTHS = 30, (64, 96), (9, 5, 12)
UP, STILL, DEPTH = "observation.images.up", "observation.images.still", "observation.images.depth"
PICTURE = {"shape": (*SIZE, 3), "names": ["height", "width", "channels"]}
PLAIN = {
    "action": {"dtype": "float32", "shape": (3,), "names": None},
    "observation.state": {"dtype": "float64", "shape": (2,), "names": None},
    UP: {"dtype": "video", **PICTURE},
}
RICH = PLAIN | {
    STILL: {"dtype": "image", **PICTURE},
    DEPTH: {"dtype": "video", **PICTURE, "shape": (*SIZE, 1), "info": {"is_depth_map": True}},
    "grid": {"dtype": "int16", "shape": (2, 3), "names": None},
    "counter": {"dtype": "uint32", "shape": (1,), "names": None},
    "coarse": {"dtype": "float16", "shape": (2,), "names": None},
    "next.done": {"dtype": "bool", "shape": (1,), "names": None},
    "note": {"dtype": "string", "shape": (1,), "names": None},
}
WINDOWS = {
    UP: [-2 / FPS, 0, 7 / FPS],
    STILL: [0],
    DEPTH: [1 / FPS],
    "action": [n / FPS for n in range(-1, 8)],
    "grid": [-1 / FPS, 0],
    "next.done": [0],
}
random = np.random.default_rng(0)


def value(key, feature):
    if feature["dtype"] == "string":
        return f'a "note" \N{SNOWMAN} {random.integers(3)}'
    if key == DEPTH:
        return random.uniform(0, 11, feature["shape"]).astype(np.float32)
    if key in (UP, STILL):
        return random.integers(0, 256, (8, 12, 3), np.uint8).repeat(8, 0).repeat(8, 1)
    most = {"bool": 2, "uint32": 2**32}.get(feature["dtype"], 100)
    numbers = random.uniform(0, most, feature["shape"])
    return (numbers if "float" in feature["dtype"] else numbers // 1).astype(feature["dtype"])


def write(root, features):
    dataset = LeRobotDataset.create("local/test", FPS, features, root)
    for episode, length in enumerate(LENGTHS):
        for _ in range(length):
            frame = {key: value(key, feature) for key, feature in features.items()}
            dataset.add_frame(frame | {"task": f"task {episode % 2}"})
        dataset.save_episode(parallel_encoding=False)
    dataset.finalize()


def annotate(root):
    """LeRobot's writer leaves the language columns to a later tool."""
    said = {"role": "user", "content": "left", "style": "plan", "camera": None, "tool_calls": None}
    call = said | {"content": None, "tool_calls": [json.dumps({"say": ["hi", 1]})]}
    for path in root.glob("data/*/*.parquet"):
        table = pq.read_table(path)
        rows = range(len(table))
        lasting = [[said | {"timestamp": 0.1}] for _ in rows]
        events = [[call, said][: row % 3] for row in rows]
        for name, column, kind in (
            ("language_persistent", lasting, language_persistent_arrow_type()),
            ("language_events", events, language_events_arrow_type()),
        ):
            *others, calls = kind.value_type
            as_text = pa.list_(pa.struct([*others, calls.with_type(pa.list_(pa.string()))]))
            table = table.append_column(name, pa.array(column, as_text).cast(kind))
        pq.write_table(table.replace_schema_metadata(), path)
    info = json.loads((root / "meta/info.json").read_text())
    info["features"] |= language_feature_info()
    (root / "meta/info.json").write_text(json.dumps(info))


def compare(root, **options):
    dataset = LeRobotDataset("local/test", root, return_uint8=True, **options)
    ends = (dataset.meta.episodes[f"dataset_{end}_index"] for end in ("from", "to"))
    relative = dataset.absolute_to_relative_idx
    sampler = EpisodeAwareSampler(
        *ends, dataset.episodes, shuffle=True, seed=5, absolute_to_relative_idx=relative
    )
    own = {"collate_fn": lerobot_collate_fn, "generator": torch.Generator()}
    sides = (
        DataLoader(dataset, 4, sampler=sampler, **own),
        LeRobotLoader(root, 4, seed=5, **options),
    )
    results = []
    for loader in sides:
        torch.manual_seed(0)
        results.append([*loader, *loader])
    for theirs, ours in zip(*results, strict=True):
        assert theirs.keys() == ours.keys(), theirs.keys() ^ ours.keys()
        for key, expected in theirs.items():
            if isinstance(expected, torch.Tensor):
                torch.testing.assert_close(
                    ours[key], expected, rtol=0, atol=0, msg=f"{key}: {{}}".format
                )
            else:
                assert ours[key] == expected, (key, ours[key], expected)
    print(len(results[0]), "batches of", len(results[0][0]), "keys are equal")


plain, rich = map(Path, sys.argv[1:])
write(plain, PLAIN)
write(rich, RICH)
annotate(rich)
compare(rich)
compare(rich, delta_timestamps=WINDOWS, episodes=[2, 0], depth_output_unit="m")
compare(rich, image_transforms=v2.Compose([v2.RandomCrop(40), v2.ColorJitter(0.5)]))
