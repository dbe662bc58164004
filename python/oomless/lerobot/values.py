"""Turns what the engine gives into the values of LeRobot's own batches."""

import json
import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

Batch = dict[str, Any]
Transform = Callable[[torch.Tensor], torch.Tensor]

_LANGUAGE_COLUMNS = ("language_persistent", "language_events")
_DEPTH_CODES = 1 << 12
_DEPTH_DEFAULTS = {"depth_min": 0.01, "depth_max": 10.0, "shift": 3.5, "use_log": True}
_MOST_MILLIMETRES = 65535


def pinned_bytes(count: int) -> torch.Tensor:
    """torch reuses pinned memory only when the copies that were started from it have ended."""
    return torch.empty(count, dtype=torch.uint8, device="cpu", pin_memory=True)


def assemble(fields: Iterable[tuple[str, str, list[int], Any]], is_pinned: bool) -> Batch:
    batch = {}
    for key, dtype, shape, data in fields:
        if dtype == "json":
            value = json.loads(data)
            if key in _LANGUAGE_COLUMNS:
                _parse_tool_calls(value)
        elif isinstance(data, torch.Tensor):
            value = data.view(getattr(torch, dtype))[: math.prod(shape)].view(shape)
        else:
            value = torch.from_numpy(np.asarray(data).view(dtype).reshape(shape))
            value = value.pin_memory() if is_pinned else value
        batch[key] = value
    return batch


def _parse_tool_calls(samples: list[list[dict[str, Any]] | None]) -> None:
    for rows in samples:
        for row in rows or ():
            if calls := row.get("tool_calls"):
                row["tool_calls"] = [json.loads(c) if isinstance(c, str) else c for c in calls]


def transform(batch: Batch, cameras: list[str], change: Transform, is_pinned: bool) -> None:
    """Sample by sample and camera by camera, so that random numbers are drawn as LeRobot's are."""
    originals = {camera: batch[camera] for camera in cameras}
    for sample in range(len(batch["task"])):
        for camera, frames in originals.items():
            result = change(frames[sample])
            if sample == 0 and (result.shape, result.dtype) != (frames.shape[1:], frames.dtype):
                pin = is_pinned and result.is_cpu
                batch[camera] = result.new_empty((len(frames), *result.shape), pin_memory=pin)
            into = batch[camera][sample]
            if result.shape != into.shape:
                raise ValueError(
                    f"image_transforms gave {camera} the shapes {list(into.shape)} and "
                    f"{list(result.shape)} in one batch: it must give one shape"
                )
            is_view = result.untyped_storage().data_ptr() == into.untyped_storage().data_ptr()
            into.copy_(result.clone() if is_view else result)


def depths(unit: str, info: str) -> list[float]:
    """The depth of each code. It is worked out in torch's arithmetic, as LeRobot's is."""
    stored = json.loads(info) or {}
    nearest, furthest, shift, is_log = (
        default if stored.get(f"video.{name}") is None else stored[f"video.{name}"]
        for name, default in _DEPTH_DEFAULTS.items()
    )
    low, high = (math.log(end + shift) if is_log else end for end in (nearest, furthest))
    codes = torch.arange(_DEPTH_CODES, dtype=torch.float32, device="cpu")
    scaled = codes * ((high - low) / (_DEPTH_CODES - 1)) + low
    metres = (scaled.exp() - shift if is_log else scaled).clamp(nearest, furthest)
    return (metres if unit == "m" else (metres * 1000).round().clamp(0, _MOST_MILLIMETRES)).tolist()
