"""One training step on a dummy batch."""

import contextlib
import gc
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from . import private, ranks
from .state import Keeper, Shield, storages, tensors_in

WRAPPERS = {"AcceleratedOptimizer", "LightningOptimizer"}


class MisuseError(TypeError):
    """No other shape would help."""


def _unwrapped(optimizer: Any) -> Any:
    """The wrappers of Accelerate and Lightning keep a scaler's and a trainer's books."""
    while WRAPPERS & {kind.__name__ for kind in type(optimizer).__mro__}:
        optimizer = optimizer.optimizer
    if not hasattr(optimizer, "param_groups"):
        raise TypeError(f"optimizer must be a torch optimizer, not {type(optimizer).__name__}")
    return optimizer


def _with_inner(optimizer: Any) -> list[Any]:
    """Some optimizers step another, which has the state."""
    inner = [each for each in vars(optimizer).values() if isinstance(each, torch.optim.Optimizer)]
    return [optimizer, *(each for each in inner if each is not optimizer)]


def _loss_in(result: Any) -> Tensor:
    loss = result[0] if isinstance(result, (tuple, list)) and result else result
    loss = loss.get("loss") if isinstance(loss, Mapping) else getattr(loss, "loss", loss)
    if not isinstance(loss, Tensor):
        raise MisuseError(f"`loss` must return the loss, and returned {type(loss).__name__}")
    if not loss.requires_grad or loss.numel() != 1:
        raise MisuseError(
            "`loss` must return one number that has a graph. "
            "Reduce it, and leave out item(), detach() and no_grad()"
        )
    return loss


def _caller(loss: Callable[..., Any], names: list[str]) -> Callable[[int, list[int]], Any]:
    """Lengths go by name if `loss` knows the names, and otherwise in order."""
    try:
        inspect.signature(loss).bind(1, **dict.fromkeys(names))
    except (TypeError, ValueError):
        return lambda batch, lengths: loss(batch, *lengths)
    return lambda batch, lengths: loss(batch, **dict(zip(names, lengths, strict=True)))


class Step:
    def __init__(
        self,
        model: Any,
        optimizer: Any,
        loss: Callable[..., Any],
        names: list[str],
        accumulate: bool,
    ) -> None:
        if not isinstance(model, torch.nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
        if not callable(loss):
            raise TypeError(f"loss must be a function of batch, {', '.join(names)}")
        several = optimizer if isinstance(optimizer, (list, tuple)) else [optimizer]
        self._model, self._loss, self._accumulates = model, _caller(loss, names), accumulate
        self._modules = list(model.modules())
        self._stepped = [_unwrapped(each) for each in several]
        self._optimizers = [inner for each in self._stepped for inner in _with_inner(each)]
        groups = [group for each in self._optimizers for group in each.param_groups]
        weights = [*model.parameters(), *(weight for group in groups for weight in group["params"])]
        self._weights: list[Tensor] = list({id(weight): weight for weight in weights}.values())
        if any(map(torch.nn.parameter.is_lazy, [*weights, *model.buffers()])):
            raise ValueError("the model has lazy modules. Run it once before profiling it")
        self.device = self._find_device()
        self.has_collectives = ranks.must_keep_step(self._modules, self._optimizers, self._weights)
        self._autocasts: set[torch.dtype] = set()
        self._is_cold = True
        self._trained: list[Tensor] = []

    def _find_device(self) -> torch.device:
        devices = {weight.device for weight in self._weights}
        others = devices - {torch.device("cpu")}
        if len(others) > 1 or not devices or any(device.type != "cuda" for device in others):
            found = ", ".join(sorted(map(str, devices))) or "no device"
            raise ValueError(
                f"the model's weights are on {found}. A profile is of one CUDA device, or the CPU"
            )
        return next(iter(others or devices))

    def gpu(self) -> tuple[int, bool] | None:
        """What it has for this process's tensors, and whether it has expandable segments."""
        if self.device.type != "cuda":
            return None
        if (backend := torch.cuda.get_allocator_backend()) != "native":
            raise RuntimeError(f"profiling needs torch's own allocator. Unset backend:{backend}")
        free, total = torch.cuda.mem_get_info(self.device)
        share = getattr(torch.cuda, "get_per_process_memory_fraction", lambda _: 1.0)(self.device)
        room = int(min(free + torch.cuda.memory_reserved(self.device), total * share))
        return room, private.has_expandable_segments()

    def prepare(self, undo: contextlib.ExitStack) -> None:
        undo.callback(self.release)
        self._old_state = set(map(id, self._state()))
        self._had_state = {id(weight) for each in self._optimizers for weight in each.state}
        keeper = self._keeper = Keeper(undo)
        keeper.keep(self._modules, self._optimizers, self._weights)
        # With several ranks, a gradient may be a view of a bucket.
        staying = keeper.set_gradients_aside(self._weights, may_move=not ranks.is_distributed())
        self._set_aside = sum(storages(self._own(staying)))
        keeper.make_worst_case(self._modules, self._optimizers)
        # Last, so that the real gradients and state have room to come back.
        undo.callback(self.drop_gradients)
        undo.enter_context(private.without_step_hooks(self._optimizers))
        self._ddps = undo.enter_context(ranks.without_ddp())
        undo.enter_context(torch.inference_mode(False))
        undo.enter_context(torch.enable_grad())  # type: ignore[no-untyped-call, unused-ignore]
        self._model.train()

    def _own(self, gradients: list[Tensor]) -> list[Tensor]:
        """Those on the device that have a storage to themselves."""
        here = [private.local_part(each) for each in gradients if each.device == self.device]
        return [each for each in here if not private.is_view(each)]

    def _state(self) -> list[Tensor]:
        state = tensors_in([each.state for each in self._optimizers])
        return [tensor for tensor in state if tensor.device == self.device]

    def drop_gradients(self) -> None:
        for weight in self._weights:
            weight.grad = None

    def recover(self) -> None:
        """A step that failed may have left the optimizer's state for some weights half made."""
        self.drop_gradients()
        if self._is_cold:
            for optimizer in self._optimizers:
                for weight in [each for each in optimizer.state if id(each) not in self._had_state]:
                    del optimizer.state[weight]
        self.release()

    def release(self) -> None:
        gc.collect()
        if self.device.type == "cuda":
            torch.cuda.empty_cache()

    def warm_up(self, batch: int, lengths: list[int]) -> None:
        """Has the optimizer make its state and libraries their workspaces, and looks around."""

        def note_autocast(*_: object) -> None:
            if torch.is_autocast_enabled(self.device.type):
                self._autocasts.add(torch.get_autocast_dtype(self.device.type))

        # Hooks and modes would have torch.compile compile again, or never.
        is_compiled = any(map(private.is_compiled, self._modules))
        with contextlib.ExitStack() as undo:
            for module in () if is_compiled else self._modules:
                if not isinstance(module, torch.jit.ScriptModule):
                    undo.callback(module.register_forward_pre_hook(note_autocast).remove)
            self.run(batch, lengths, watches=not is_compiled)
        self._is_cold = False

    @contextlib.contextmanager
    def _shield(self, *, skips: bool) -> Iterator[None]:
        if self._keeper.shielded:
            with private.without_compiling(), Shield(self._keeper, skips=skips):
                yield
        else:
            yield

    def run(self, batch: int, lengths: list[int], *, watches: bool = False) -> None:
        """Whatever `loss` returns lives to the end, as it does in a training loop."""
        try:
            with self._shield(skips=False) if watches else contextlib.nullcontext():
                result = self._loss(batch, lengths)
            _loss_in(result).backward()  # type: ignore[no-untyped-call, unused-ignore]
            with self._shield(skips=True):
                for optimizer in self._stepped:
                    optimizer.step()
        finally:
            # Inside the caller's own autocast, its copies of the weights would outlive the step.
            torch.clear_autocast_cache()
        if self._accumulates:
            self._trained = [weight for weight in self._weights if weight.grad is not None]
        else:
            self.drop_gradients()

    def _gradients(self) -> list[Tensor]:
        gradients = (weight.grad for weight in self._weights)
        return [each for each in gradients if each is not None and each.device == self.device]

    def floor(self) -> int:
        """What is there between steps."""
        if self._accumulates:
            # After a step that failed.
            for weight in (each for each in self._trained if each.grad is None):
                weight.grad = torch.zeros_like(weight)
        # DDP copies the buffers into one tensor to send them.
        extra = [size for ddp in self._ddps for size in storages(ddp.buffers())]
        if self.device.type == "cuda":
            return torch.cuda.memory_allocated(self.device) - self._set_aside + sum(extra)
        extra += [
            each.nbytes for ddp in self._ddps for each in ddp.parameters() if each.requires_grad
        ]
        held = tensors_in([vars(module) for module in self._modules], depth=3)
        return sum(storages([*self._weights, *held, *self._state(), *self._gradients()])) + sum(
            extra
        )

    def remade(self) -> list[int]:
        """The sizes of the tensors in the floor that the job will make again."""
        new = [tensor for tensor in self._state() if id(tensor) not in self._old_state]
        return storages([*new, *self._gradients()])

    def made_for(self) -> dict[str, str]:
        model = self._model
        while isinstance(model, torch.nn.parallel.DistributedDataParallel):
            model = model.module
        count = sum(weight.numel() for weight in self._weights)
        types = {weight.dtype for weight in self._weights if weight.is_floating_point()}
        names = sorted(map(str, types)) + sorted(f"autocast to {each}" for each in self._autocasts)
        on_gpu = self.device.type == "cuda"
        return {
            "device": self.device.type,
            "device_name": torch.cuda.get_device_name(self.device) if on_gpu else "CPU",
            "torch": str(torch.__version__),
            "model": f"{type(model).__name__} with {count:,} weights",
            "optimizer": ", ".join(type(each).__name__ for each in self._stepped),
            "precision": ", ".join(names).replace("torch.", ""),
        }
