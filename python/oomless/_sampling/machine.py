"""The card, its allocator and the other ranks. A program that has not imported torch has none."""

import os
import sys
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, TypeVar

from oomless._native import card_budget
from oomless._sampling import private

T = TypeVar("T")

MIB = 1 << 20
# CUDA's libraries and kernels load on first use, after the card has been asked what it has free.
LOADED_LATER = 128 * MIB
# A process that has freed this many tensors has run steps, and loads little more.
WARM_FREES, LOADED_LATER_IF_WARM = 1000, 32 * MIB
# What NCCL is expected to take, where it cannot be measured.
COMMUNICATOR = 1024 * MIB
# Each allowance is at most one part in this many of a small card.
SMALL_CARD_PARTS = 16
# Free memory wavers from run to run. In steps of this size it seldom changes the batches.
STEP = 8 * MIB


@dataclass(frozen=True)
class Card:
    """Bytes that the allocator may reserve."""

    # If no library had yet to load.
    most: int
    safe: int
    # What any rank would expect of such a card, without looking at what is free.
    expected: int


def _distributed() -> Any:
    module = sys.modules.get("torch.distributed")
    return module if module and module.is_available() and module.is_initialized() else None


def _cuda() -> Any:
    torch = sys.modules.get("torch")
    return torch.cuda if torch and torch.cuda.is_available() else None


def ranks() -> tuple[int, int]:
    """This rank and their number, by torch.distributed, or by torchrun before that starts."""
    if distributed := _distributed():
        return distributed.get_rank(), distributed.get_world_size()
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    return 0, 1


def can_gather() -> bool:
    distributed = _distributed()
    return bool(distributed) and ranks()[1] > 1 and distributed.get_backend() != "fake"


def gather(value: T) -> list[T]:
    """Every rank's `value`."""
    cuda, values = _cuda(), [value] * ranks()[1]
    with cuda.device(_device(cuda)) if cuda else nullcontext():
        _distributed().all_gather_object(values, value)
    return values


def _device(cuda: Any) -> int:
    """Where the job's tensors are, or else where they are going to be."""
    fullest: int = max(range(cuda.device_count()), key=cuda.memory_allocated)
    local_rank = int(os.environ.get("LOCAL_RANK", "0")) % cuda.device_count()
    return fullest if cuda.memory_allocated(fullest) else cuda.current_device() or local_rank


def card() -> Card | None:
    if not (cuda := _cuda()):
        return None
    device = _device(cuda)
    free, total = cuda.mem_get_info(device)
    fraction = getattr(cuda, "get_per_process_memory_fraction", lambda _: 1.0)(device)
    allowed, ours = int(total * fraction), free + cuda.memory_reserved(device)
    is_warm = cuda.memory_stats(device).get("allocation.all.freed", 0) >= WARM_FREES
    allowances = LOADED_LATER_IF_WARM if is_warm else LOADED_LATER, COMMUNICATOR
    later, communicator = (min(size, total // SMALL_CARD_PARTS) for size in allowances)
    sizes = ours, (ours - later) // STEP * STEP, card_budget(total) - communicator
    return Card(*(max(min(size, allowed), 0) for size in sizes))


def allocator() -> tuple[str, float]:
    """Its settings as text, and by what factor it may round a tensor's size up."""
    cuda = _cuda()
    if not cuda:
        text = os.environ.get("PYTORCH_CUDA_ALLOC_CONF", os.environ.get("PYTORCH_ALLOC_CONF", ""))
        return text, 1.0
    if cuda.get_allocator_backend() != "native":
        return "", 1.0
    settings = private.allocator_settings()
    divisions = [count for count in settings["roundup_power2_divisions"].values() if count > 1]
    rounding = 1 + 1 / min(divisions) if divisions else 1.0
    return f"expandable_segments:{settings['expandable_segments']}", rounding
