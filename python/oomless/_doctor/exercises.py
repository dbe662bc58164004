"""A small piece of real work for each package that oomless knows. Each raises if it goes wrong."""

from __future__ import annotations

import importlib
import os
from collections.abc import Callable
from typing import Any

SIDE = 64
GREY = 126
# GREY, once it is stretched from video's range to the full one.
DECODED = 128


def _expect(what: str, got: object, wanted: object) -> None:
    if got != wanted:
        raise RuntimeError(f"{what} gave {got}, where {wanted} is right")


def _torch(torch: Any, _stem: str) -> None:
    _expect("a matrix product", (torch.ones(2, 3) @ torch.ones(3, 2)).sum().item(), 12)


def _torchvision(torch: Any, _stem: str) -> None:
    boxes = torch.tensor([[0.0, 0, 9, 9], [0, 0, 9, 8], [20, 20, 29, 29]])
    nms = importlib.import_module("torchvision.ops").nms
    _expect("nms", nms(boxes, torch.tensor([0.9, 0.8, 0.7]), 0.5).tolist(), [0, 2])


def _torchaudio(torch: Any, _stem: str) -> None:
    lfilter = importlib.import_module("torchaudio.functional").lfilter
    signal = lfilter(torch.tensor([1.0, 0, 0]), torch.tensor([1.0, -0.5]), torch.tensor([1.0, 0]))
    _expect("lfilter", signal.tolist(), [1, 0.5, 0.25])


def _torchcodec(_torch: Any, stem: str) -> None:
    # Raw frames, since no codec is in every FFmpeg.
    path = f"{stem}-{os.getpid()}.y4m"
    frame = b"FRAME\n" + bytes([GREY]) * SIDE**2 + bytes([128]) * (SIDE**2 // 2)
    with open(path, "wb") as file:
        file.write(b"YUV4MPEG2 W%d H%d F10:1 Ip A1:1 C420jpeg\n" % (SIDE, SIDE) + frame * 4)
    decoders = importlib.import_module("torchcodec.decoders")
    open_video = getattr(decoders, "VideoDecoder", None) or decoders.SimpleVideoDecoder
    decoded = open_video(path)[0]
    _expect("decoding a frame", tuple(decoded.shape), (3, SIDE, SIDE))
    level = decoded.float().mean().item()
    _expect("decoding a grey frame", DECODED if abs(level - DECODED) < 4 else level, DECODED)


EXERCISES: dict[str, Callable[[Any, str], None]] = {
    "torch": _torch,
    "torchvision": _torchvision,
    "torchaudio": _torchaudio,
    "torchcodec": _torchcodec,
}
