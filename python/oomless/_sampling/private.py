"""The samplers' private torch calls. tests/test_sampler*.py fail if one changes."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any


def allocator_settings() -> dict[str, Any]:
    """What the allocator runs with, which the environment does not always say."""
    import torch

    return dict(torch.cuda.memory._snapshot()["allocator_settings"])  # type: ignore[no-untyped-call, unused-ignore]


def delivery_counter(caller: FrameType | None) -> Callable[[], int] | None:
    """If `caller` is torch's own loader with workers, tells how many batches it has handed on.

    That loader draws batches ahead of the training loop, and tells a sampler nothing.
    """
    module = sys.modules.get("torch.utils.data.dataloader")
    if caller is None or caller.f_code.co_name != "_next_index":
        return None
    loader = caller.f_locals.get("self")
    if type(loader) is not getattr(module, "_MultiProcessingDataLoaderIter", None):
        return None
    # To hold the loader itself would keep its workers alive.
    fields = vars(loader)
    return (lambda: int(fields["_num_yielded"])) if "_num_yielded" in fields else None
