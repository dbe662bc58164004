"""The hooks in a watched job. With `torch_state`, it has every use of torch's private names."""

import contextlib
import functools
import sys
import time
import weakref
from collections.abc import Callable, Iterator
from itertools import islice
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data.dataloader import _BaseDataLoaderIter

from . import source
from .channel import BATCHES, STEPS, Channel

MOST_SHAPES = 6
# A longer list is measured from this many items.
MOST_ITEMS = 64
MOST_PARTS = 256
# How many module calls of a step are looked at for one that takes a tensor.
MOST_TRIES = 8
# A module that is called faster than this is a cell in a loop, not the model.
QUICK_CALL_SECONDS = 0.002
DEEPEST_GRAPH = 20_000
# torch counts its own hooks up from zero.
_HOOK_ID = -id(sys.modules[__name__])
_OWN_BATCHES = "oomless.lerobot.batches"

_SHAPE = attrgetter("shape")
_ONLY_TENSORS = frozenset([torch.Tensor]).issuperset
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_SCALARS = {str, int, float, bool, bytes, type(None)}
_MODULE_PLUMBING = set(vars(torch.nn.Module())) - {"_modules", "_buffers", "_forward_hooks"}


class TensorFacts(NamedTuple):
    storage: int
    storage_bytes: int
    own_bytes: int
    graph: bool
    shared: bool
    on_gpu: bool = False


def describe_tensor(value: Any) -> TensorFacts | None:
    """None for anything but a plain dense tensor: a subclass would run its own code."""
    if type(value) not in _PLAIN or value.layout is not torch.strided:
        return None
    graph = value.requires_grad and not value.is_leaf
    if not (value.is_cpu or value.is_cuda):
        return TensorFacts(0, 0, 0, graph, shared=False)
    storage = value.untyped_storage()
    shared = value.is_cpu and storage.is_shared()
    return TensorFacts(storage._cdata, storage.nbytes(), value.nbytes, graph, shared, value.is_cuda)


def graph_depth(tensor: Any) -> int:
    """How far back a tensor's history goes. Each `total += loss` adds to it."""
    node, depth = tensor.grad_fn, 0
    while node is not None and depth < DEEPEST_GRAPH:
        inputs = [parent for parent, _ in node.next_functions if parent is not None]
        node = min(inputs, key=lambda parent: parent._sequence_nr(), default=None)
        depth += 1
    return depth


def without_plumbing(attributes: dict[str, object]) -> dict[str, object]:
    """Leaves out the dozen empty tables that every module has."""
    if "_forward_pre_hooks" not in attributes:
        return attributes
    return {name: value for name, value in attributes.items() if name not in _MODULE_PLUMBING}


def is_bounded(value: object) -> bool:
    """A loader's queue and an optimizer's state fill by design, and only so far."""
    return issubclass(type(value), (_BaseDataLoaderIter, torch.optim.Optimizer))


def in_worker() -> bool:
    return torch.utils.data.get_worker_info() is not None


def while_profiling(aside: Callable[[], Any]) -> None:
    """`oomless.profile` runs its steps inside this context. It cannot import the agent."""
    vars(sys).setdefault("oomless_asides", []).append(aside)


def when_cuda_starts(call: Callable[[], None]) -> None:
    torch.cuda._lazy_call(call)  # type: ignore[no-untyped-call, unused-ignore]


def before_backward(hook: Callable[[], None]) -> None:
    """`backward` calls this just before it runs the engine."""
    after(torch.autograd, "_make_grads", lambda *_: hook())


def in_backward() -> bool:
    """Recomputation runs backward passes of its own, inside the job's."""
    return torch._C._current_graph_task_id() != -1


def drop_cublas_workspaces() -> None:
    """No tensor holds them. Torch makes them again when they are next needed."""
    torch._C._cuda_clearCublasWorkspaces()


def after_allocator_settings(hook: Callable[[None, str], None]) -> None:
    for name in (
        "_accelerator_setAllocatorSettings",
        "_cuda_cudaCachingAllocator_set_allocator_settings",
    ):
        if hasattr(torch._C, name):
            after(torch._C, name, hook)


def driver_table() -> object:
    """The address of `c10::cuda::DriverAPI`, which expandable segments are about to fill anyway."""
    import ctypes

    # Without NVML it throws, and nothing here could catch that.
    ctypes.CDLL("libnvidia-ml.so.1")
    get = ctypes.CDLL("libc10_cuda.so")["_ZN3c104cuda9DriverAPI3getEv"]
    get.restype = ctypes.c_void_p
    return ctypes.c_void_p(get())


def plain_tensor(value: Any) -> torch.Tensor | None:
    """A dense tensor that owns its memory: the value itself, or this rank's shard of it."""
    part: Any = (
        value if type(value) in _PLAIN else getattr(value, "__dict__", {}).get("_local_tensor")
    )
    is_plain = type(part) in _PLAIN and part.layout is torch.strided and torch._C._has_storage(part)
    return part if is_plain and not torch._is_functional_tensor(part) else None


def unfit_for_the_null_gpu() -> str | None:
    name, cuda = f"torch {torch.__version__}", torch.version.cuda
    if cuda is None:
        build = "ROCm" if torch.version.hip else "CPU-only"
        return f"{name} is a {build} build. Install a CUDA build: it needs no GPU to install"
    if cuda.partition(".")[0] not in ("12", "13"):
        return f"{name} is built for CUDA {cuda}. Install one that is built for CUDA 12 or 13"
    return None


@functools.lru_cache(maxsize=1)
def _gpu_capacity(device: int, reserved: int) -> int:
    """What the allocator could have. The driver is asked again only when `reserved` changes."""
    free, total = torch.cuda.mem_get_info(device)
    fraction = getattr(torch.cuda, "get_per_process_memory_fraction", lambda _: 1.0)(device)
    return int(min(free + reserved, total * fraction))


def gpu_capacity(device: int, reserved: int) -> int | None:
    """Only for a card in use: asking would make a context on another, and could spoil a capture."""
    return None if torch.cuda.is_current_stream_capturing() else _gpu_capacity(device, reserved)


def gpu_figures(device: int) -> Any:
    """The allocator's own counters. The driver is not asked."""
    return torch.cuda.memory_stats_as_nested_dict(device)


def gpu_figures_of_all() -> list[Any]:
    is_started = torch.cuda.is_initialized()  # type: ignore[no-untyped-call, unused-ignore]
    return [*map(gpu_figures, range(torch.cuda.device_count()))] if is_started else []


def _measure(batch: object) -> tuple[list[list[int]], int, int]:
    """A batch's first shapes, its number of tensors and its bytes."""
    shapes: list[list[int]] = []
    tensors = size = 0.0
    parts: list[tuple[Any, float]] = [(batch, 1.0)]
    for part, stands_for in islice(parts, MOST_PARTS):
        kind = type(part)
        if kind is torch.Tensor or issubclass(kind, torch.Tensor) or kind.__name__ == "ndarray":
            try:
                shape, size = [*part.shape], size + part.nbytes * stands_for
            except RuntimeError:
                # Sparse and nested tensors have no one size.
                continue
            tensors += stands_for
            if len(shapes) < MOST_SHAPES:
                shapes.append(shape)
        elif issubclass(kind, (list, tuple)):
            if (part and type(part[0]) not in _SCALARS) or len(part) < 8:
                each = stands_for * max(1.0, len(part) / MOST_ITEMS)
                parts += [(item, each) for item in part[:MOST_ITEMS]]
        elif kind not in _SCALARS and len(parts) < MOST_PARTS:
            fields = part if issubclass(kind, dict) else getattr(part, "__dict__", None)
            if isinstance(fields, dict):
                parts += [(item, stands_for) for item in islice(dict.values(fields), MOST_ITEMS)]
    return shapes, int(tensors), int(size)


def _unhooked(module: Any) -> bool:
    """No other hook would be handed this module's inputs."""
    return not (
        module._forward_pre_hooks
        or module._forward_hooks
        or _global_forward_pre_hooks
        or _global_forward_hooks
    )


def after(owner: Any, name: str, hook: Callable[..., None]) -> None:
    """Call `hook(result, *args)` after a method."""
    method = getattr(owner, name)

    @functools.wraps(method)
    def watched(*args: Any, **kwargs: Any) -> Any:
        try:
            result = method(*args, **kwargs)
        except BaseException as error:
            # Leave this frame out of the job's traceback.
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
            raise
        if not is_dynamo_compiling():
            try:  # noqa: SIM105 (this runs for every batch, and `suppress` is slow)
                hook(result, *args)
            except Exception:
                pass
        return result

    setattr(owner, name, watched)


class Hooks:
    """Counts steps and measures batches."""

    def __init__(self, channel: Callable[[], Channel]) -> None:
        self._channel = channel
        self._optimizer: Callable[[], object] = lambda: None
        self._loaders: set[tuple[object, ...]] = set()
        self._step_has_batch = False
        self._compiles = False
        self._tries = 0
        # The module that takes the step's batch, how often it has been called, and when last.
        self._model: int | None = None
        self._calls = (0, 0.0)

        class Inputs(tuple[object, ...]):
            """A call's inputs. They are freed as the call returns, which sets the hook again."""

            # No Python code runs here, so Ctrl-C cannot be lost in it.
            __del__ = staticmethod(
                functools.partial(
                    _global_forward_pre_hooks.__setitem__, _HOOK_ID, self._module_called
                )
            )

        self._inputs = Inputs
        # The shapes of the last batch, if it was a plain row of tensors, and where it was sent.
        self._last: tuple[object, Channel] | None = None
        self._shapes: list[list[int]] = []
        self._size = 0
        # These are told the shapes of every batch, and of every step of the first optimizer.
        self.on_batch: list[Callable[[list[list[int]]], None]] = []
        self.on_step: list[Callable[[], None]] = []
        # These are told the address of each new loader, and of each batch's, with its bytes.
        self.on_loader: list[Callable[[int], None]] = []
        self.on_load: list[Callable[[int, int, list[list[int]]], None]] = []
        # These are given each DataLoader's batch itself, its iterator, its bytes and its shapes.
        self.on_delivery: list[Callable[[object, object, int, list[list[int]]], None]] = []
        # In a rehearsal, torch.compile compiles nothing.
        self.may_compile = True

    def install(self, after_import: Callable[[str, Callable[[], None]], None]) -> None:
        register_optimizer_step_post_hook(self._stepped)
        while_profiling(self.aside)
        after(torch.optim.Optimizer, "__init__", self._optimizer_made)
        after(_BaseDataLoaderIter, "__init__", self._loader_started)
        after(_BaseDataLoaderIter, "__next__", self._batch_loaded)
        after_import(_OWN_BATCHES, self._watch_own_loader)
        self._await_model_input()
        if "torch._dynamo.eval_frame" in sys.modules:
            self._watch_for_compile()
        else:
            after_import("torch._dynamo.eval_frame", self._watch_for_compile)

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """The dummy batches of `oomless.profile` are not the job's. It skips step hooks itself."""
        was_waiting = _global_forward_pre_hooks.pop(_HOOK_ID, None)
        try:
            yield
        finally:
            if was_waiting:
                self._await_model_input()

    def _watch_own_loader(self) -> None:
        after(sys.modules[_OWN_BATCHES].Batches, "__next__", self._batch_loaded)

    def counts_steps_of(self, optimizer: object) -> bool:
        return self._optimizer() is optimizer

    def _stepped(self, optimizer: object, _args: object, _kwargs: object) -> None:
        if is_dynamo_compiling():
            return
        try:
            first = self._optimizer()
            if first is None:
                self._optimizer = weakref.ref(optimizer)
            elif first is not optimizer:
                return
            channel = self._channel()
            channel.counters[STEPS] += 1
            for listener in self.on_step:
                listener()
            if not self._step_has_batch:
                self._await_model_input()
            self._step_has_batch = False
        except Exception:
            pass

    def _optimizer_made(self, _result: None, optimizer: Any, *_: object) -> None:
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        facts = {
            "name": type(optimizer).__name__,
            "weights": sum(weight.nbytes for weight in weights if weight.requires_grad),
            "on_host": all(weight.is_cpu for weight in weights),
            "momentum": bool(optimizer.defaults.get("momentum")),
        }
        self._channel().note(optimizer=facts)
        self._await_model_input()

    def _loader_started(self, _result: None, iterator: object, loader: Any, *_: object) -> None:
        for listener in self.on_loader:
            listener(id(iterator))
        # From here on, a module that is called may be one of the dataset's transforms.
        _global_forward_pre_hooks.pop(_HOOK_ID, None)
        facts = {
            "dataset": type(loader.dataset).__name__,
            "batch_size": loader.batch_size or getattr(loader.batch_sampler, "batch_size", None),
            "workers": loader.num_workers,
            "prefetch": loader.prefetch_factor,
            "pin_memory": bool(loader.pin_memory),
            "persistent": bool(loader.persistent_workers),
        }
        if (key := tuple(facts.values())) not in self._loaders:
            self._loaders.add(key)
            place = source.innermost_user_line(sys._getframe())
            self._channel().note(loader=facts | {"location": place and source.location(*place)})

    def _batch_loaded(self, batch: object, iterator: object) -> None:
        if self._report(batch, id(iterator)):
            self._step_has_batch = True
            for listener in self.on_delivery:
                listener(batch, iterator, self._size, self._shapes)

    def _report(self, batch: Any, loader: int) -> bool:
        """Return whether it has any tensor. A batch like the last is only counted.

        With no loader, training and evaluation pass for two: whether gradients are on.
        """
        channel, kind = self._channel(), type(batch)
        row = (
            batch.values() if kind is dict else batch if kind is list or kind is tuple else [batch]
        )
        outline = [*map(_SHAPE, row)] if _ONLY_TENSORS(map(type, row)) else None
        if outline and (outline, channel) == self._last:
            channel.counters[BATCHES] += 1
        else:
            shapes, tensors, size = _measure(batch)
            if not shapes:
                return False
            self._last, self._shapes, self._size = (outline, channel), shapes, size
            channel.counters[BATCHES] += 1
            channel.batch(shapes, tensors, size)
        for listener in self.on_batch:
            listener(self._shapes)
        for told in self.on_load:
            told(loader, self._size, self._shapes)
        if _global_forward_pre_hooks:
            _global_forward_pre_hooks.pop(_HOOK_ID, None)
        return True

    def _await_model_input(self) -> None:
        """With no DataLoader, the batch is what the step's first module is called with.

        A global hook slows every module call, so this one removes itself when it fires.
        """
        if not self._compiles:
            self._tries, self._model, self._calls = MOST_TRIES, None, (0, 0.0)
            _global_forward_pre_hooks[_HOOK_ID] = self._module_called

    def _module_called(self, module: object, inputs: tuple[object, ...]) -> object:
        if is_compiling():
            return None
        try:
            self._tries -= 1
            # Reading a shape would become part of a TorchScript trace.
            if self._tries < 0 or self._compiles or torch._C._get_tracing_state() or in_worker():
                _global_forward_pre_hooks.pop(_HOOK_ID, None)
            elif self._model in (None, id(module)) and self._report(
                inputs, torch.is_grad_enabled()
            ):
                (calls, last), now = self._calls, time.monotonic()
                self._tries, self._model, self._calls = MOST_TRIES, id(module), (calls + 1, now)
                # Evaluation and gradient accumulation call the model again before the next step.
                if (calls < MOST_TRIES or now - last > QUICK_CALL_SECONDS) and _unhooked(module):
                    return self._inputs(inputs)
        except Exception:
            _global_forward_pre_hooks.pop(_HOOK_ID, None)
        return None

    def _watch_for_compile(self) -> None:
        after(sys.modules["torch._dynamo.eval_frame"].OptimizeContext, "__init__", self._compiling)

    def _compiling(self, *_: object) -> None:
        """torch.compile warns of global module hooks, and would trace into them."""
        if self.may_compile and not self._compiles:
            self._compiles = True
            # It would compile the hook on a `backward` that a compiled function calls.
            torch.autograd._make_grads = torch.compiler.disable(torch.autograd._make_grads)  # type: ignore[no-untyped-call, unused-ignore]
            _global_forward_pre_hooks.pop(_HOOK_ID, None)
