"""Finds the variables that grow.

It walks out from the job's frames and modules, so everything that it finds has a name. It does not
use `gc.get_objects`, which hands out half-built tuples and can break the thread that owns them.
It runs none of the job's code: objects are read through their base types.
"""

import functools
import gc
import inspect
import sys
import time
from collections import deque
from collections.abc import Container, Iterable, Iterator
from itertools import islice
from types import FrameType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from . import source, torch_hooks

SECONDS = 0.04
# A container with more items is weighed from a few of them, and not entered.
SMALL = 48
LARGE_BUFFER = 64 << 10
MOST_WEIGHED = 300
MOST_REPORTED = 6
MOST_REMEMBERED = 50_000

_CONTAINERS = (list, dict, deque, set, tuple)
_BUFFERS = (bytes, bytearray, str)
_SCALARS = {int, float, bool, type(None)}
_CACHE: type = type(functools.lru_cache(len))


# Variables of one name in different scopes are different variables.
Key = tuple[str, str, int]


class Path(NamedTuple):
    """How a value is reached."""

    name: str
    # The words of the name that source code would show, innermost first.
    words: tuple[str, ...]
    file: str
    line: int


def _base(value: object) -> Any:
    return next((base for base in _CONTAINERS if issubclass(type(value), base)), None)


def _most_items(value: Any) -> int | None:
    return vars(deque)["maxlen"].__get__(value) if _base(value) is deque else None


def _is_data(value: object) -> bool:
    return type(value) in _BUFFERS or type(value).__name__ in ("Tensor", "ndarray")


def _attributes(value: object) -> dict[str, object]:
    kind = type(value)
    if kind.__dictoffset__ and not issubclass(kind, (ModuleType, type)):
        slot = inspect.getattr_static(kind, "__dict__", None)
        if not isinstance(slot, property):
            attributes = object.__getattribute__(value, "__dict__")
            return attributes if type(attributes) is dict else {}
    return {}


def _first_line(kind: type) -> int:
    methods = [method for method in vars(kind).values() if type(method) is FunctionType]
    return min((method.__code__.co_firstlineno for method in methods), default=1)


def _newest(container: Any, base: Any, count: int) -> list[object]:
    if base is dict:
        return list(islice(reversed(dict.values(container)), count))
    return list(
        islice(
            base.__reversed__(container) if base in (list, deque) else base.__iter__(container),
            count,
        )
    )


def item_kind(value: object, has_graph: bool) -> str:
    """The type of a container's items, or "graph" for a tensor that is counted by its history."""
    if base := _base(value):
        return type(_newest(value, base, 1)[0]).__name__
    return "graph" if has_graph else type(value).__name__


class Weight:
    """Estimates what a container holds from its newest items, on the host or on GPUs."""

    def __init__(self, value: object, on_gpu: bool = False, leave_out: Container[int] = ()) -> None:
        self._leave_out = leave_out
        self.graph = self.shared = self.uses_gpu = False
        self._on_gpu = on_gpu
        self._storages: set[int] = set()
        self._left = MOST_WEIGHED
        self.bytes = self._of(value, depth=4)

    def _of(self, value: object, depth: int) -> int:
        kind = type(value)
        if tensor := torch_hooks.describe_tensor(value):
            self.graph |= tensor.graph
            self.shared |= tensor.shared
            self.uses_gpu |= tensor.on_gpu
            if tensor.on_gpu != self._on_gpu or tensor.storage in self._leave_out:
                return 0
            # A slice keeps its whole storage alive, but many slices of one storage count it once.
            repeated = tensor.storage in self._storages
            self._storages.add(tensor.storage)
            return tensor.own_bytes if repeated else tensor.storage_bytes
        if kind.__name__ == "ndarray":
            return 0 if self._on_gpu else int(object.__getattribute__(value, "nbytes"))
        if kind in _BUFFERS or kind in _SCALARS or kind.__name__ == "BytesIO":
            return 0 if self._on_gpu else sys.getsizeof(value)
        base = _base(value)
        self._left -= 1
        if depth == 0 or self._left < 0:
            return 0
        if base is None:
            return self._of(_attributes(value), depth - 1)
        count: int = base.__len__(value)
        # The fields of a record differ, and the items of a collection are alike.
        sampled = _newest(value, base, SMALL if base is dict and count <= SMALL else 8)
        sizes = sorted(self._of(item, depth - 1) for item in sampled)
        return sum(sizes) if count <= len(sizes) else (sizes[len(sizes) // 2] + 8) * count


def _variables(frame: FrameType) -> dict[str, object]:
    variables = frame.f_locals
    copy = dict(variables)
    # Before Python 3.13 that was a snapshot, which the frame keeps, and it would keep the job's
    # tensors alive. Empty it, unless the job holds it too, from `locals()`.
    code = frame.f_code
    if (
        type(variables) is dict
        and code.co_flags & inspect.CO_OPTIMIZED
        and sys.getrefcount(variables) == 3
    ):
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            variables.pop(name, None)
    return copy


def _frames(stacks: Iterable[FrameType]) -> Iterator[tuple[FrameType, dict[str, object]]]:
    for innermost in stacks:
        frame: FrameType | None = innermost
        # A debugger or profiler writes the snapshot back to the frame that it was handed.
        while frame is not None and frame.f_trace is None:
            # What Python's own frames hold, as a queue's feeder does, is on its way elsewhere.
            file = frame.f_code.co_filename
            plumbing = not source.is_users(file) and "-packages" not in file
            variables = (
                {}
                if plumbing or not frame.f_code.co_flags & inspect.CO_OPTIMIZED
                else _variables(frame)
            )
            yield frame, variables
            frame = frame.f_back
            if frame is not None and any(value is frame for value in variables.values()):
                break


class Census:
    def __init__(self, sizes: dict[Key, tuple[int, int]], seconds: float = SECONDS) -> None:
        """`sizes` has each name's items and bytes at the last census, and is updated."""
        self._before = sizes
        self._seconds = seconds
        self._found: dict[Key, list[tuple[Path, object, int]]] = {}
        self._grown: list[tuple[Path, dict[str, Any]]] = []
        self._shrunk: list[str] = []
        self._queue: deque[tuple[Path, object]] = deque()
        self._seen: set[int] = set()
        self._caches: set[int] = set()
        self._files: dict[str, None] = {}

    def walk(self, stacks: list[FrameType]) -> None:
        """Call this with the job paused. It keeps no reference to any of the job's objects."""
        deadline = time.perf_counter() + self._seconds
        try:
            frames = list(_frames(stacks))
            for users in (True, False):
                self._add_roots(frames, users)
                while self._queue and time.perf_counter() < deadline:
                    try:
                        self._visit(*self._queue.popleft())
                    except Exception:
                        continue
            self._walked()
            for key, found in self._found.items():
                try:
                    self._compare(key, found)
                except Exception:
                    continue
        finally:
            self._queue.clear()
            self._found.clear()

    def result(self) -> dict[str, object]:
        """The variables that grew most, by size and by count, with the lines that add to them."""
        by_size = sorted(self._grown, key=lambda found: -found[1]["bytes"] - found[1]["gpu_bytes"])
        by_count = sorted(
            self._grown, key=lambda found: (not found[1]["graph"], -found[1]["items"])
        )
        grown = self.located(by_size[:MOST_REPORTED] + by_count[:MOST_REPORTED])
        return {"grown": grown, "shrunk": self._shrunk[:100]}

    def located(self, found: list[tuple[Path, dict[str, Any]]]) -> list[dict[str, Any]]:
        holders = {}
        for path, holder in found:
            places = [(path.file, path.line), *((file, 1) for file in islice(self._files, 8))]
            if path.name not in holders and (line := self._line_of(path, places)):
                holder.update(location=source.location(*line), function=source.function_at(*line))
            holders[path.name] = holder
        return list(holders.values())

    def _line_of(self, path: Path, places: list[tuple[str, int]]) -> tuple[str, int] | None:
        return source.line_that_adds(path.words, places)

    def _walked(self) -> None:
        """Every variable has been found, and none has been weighed."""

    def _add_roots(self, frames: list[tuple[FrameType, dict[str, object]]], users: bool) -> None:
        for frame, variables in reversed(frames):
            code = frame.f_code
            if source.is_users(code.co_filename) == users:
                if users:
                    self._files[code.co_filename] = None
                    self._add_scope(frame.f_globals, code.co_filename, 1)
                self._add_scope(variables, code.co_filename, code.co_firstlineno)
        for module in list(sys.modules.values()) if users else ():
            file = vars(module).get("__file__") if type(module) is ModuleType else None
            if type(file) is str and source.is_users(file):
                self._files[file] = None
                self._add_scope(vars(module), file, 1)

    def _add_scope(self, variables: Any, file: str, line: int) -> None:
        for name, value in variables.items():
            if type(name) is str and not name.startswith("__"):
                self._add(Path(name, (name,), file, line), value)

    def _add(self, path: Path, value: object) -> None:
        if type(value) not in _SCALARS and id(value) not in self._seen:
            self._seen.add(id(value))
            self._queue.append((path, value))

    def _visit(self, path: Path, value: Any) -> None:
        kind = type(value)
        if base := _base(value):
            count = base.__len__(value)
            if _most_items(value) is not None:
                self._caches.add(id(value))
            if base is not tuple:
                self._count(path, value, count)
            if count <= SMALL:
                self._enter(path, value, base)
        elif "[...]" in path.name and _is_data(value):
            # It comes and goes with its list, which is weighed as a whole.
            return
        elif tensor := torch_hooks.describe_tensor(value):
            if tensor.graph and value.numel() == 1:
                self._count(path, value, torch_hooks.graph_depth(value))
            elif tensor.own_bytes >= LARGE_BUFFER and not value.requires_grad:
                self._count(path, value, len(value))
        elif kind in _BUFFERS or kind.__name__ == "ndarray":
            if Weight(value).bytes >= LARGE_BUFFER:
                self._count(path, value, len(value))
        elif kind is _CACHE:
            cache = next(
                part
                for part in gc.get_referents(value)
                if type(part) is dict and part is not vars(value)
            )
            # A bounded cache keeps its results in links that Python code cannot open.
            self._count(path, cache, len(cache))
            self._caches.add(id(cache))
        elif kind is MethodType:
            # Torch's frames hold the agent's hooks, and the agent's own tables grow too.
            if type(value.__self__) is not torch_hooks.Hooks:
                self._add(path, value.__self__)
        elif kind is FunctionType:
            self._enter_function(value)
        elif issubclass(kind, type):
            if file := self._file_of(value):
                self._enter_attributes(
                    path._replace(name=value.__name__, file=file, line=_first_line(value)),
                    vars(value),
                )
        elif not kind.__module__.startswith("multiprocessing") and not torch_hooks.is_bounded(
            value
        ):
            if file := self._file_of(kind):
                path = path._replace(name=kind.__name__, file=file, line=_first_line(kind))
                self._add(path, kind)
            self._enter_attributes(path, torch_hooks.without_plumbing(_attributes(value)))

    def _enter(self, path: Path, container: Any, base: Any) -> None:
        any_item = path._replace(name=f"{path.name}[...]")
        for key, item in (
            dict.items(container) if base is dict else enumerate(base.__iter__(container))
        ):
            if type(key) is str and key.isidentifier():
                self._add(
                    path._replace(name=f"{path.name}[{key!r}]", words=(key, path.words[0])), item
                )
            elif not _is_data(item):
                self._add(any_item, item)

    def _enter_attributes(self, path: Path, attributes: Any) -> None:
        for name, value in attributes.items():
            if type(name) is str and not name.startswith("__"):
                self._add(
                    path._replace(name=f"{path.name}.{name}", words=(name, path.words[0])), value
                )

    def _enter_function(self, function: FunctionType) -> None:
        code = function.__code__
        if source.is_users(code.co_filename):
            arguments = reversed(code.co_varnames[: code.co_argcount])
            kept = dict(zip(arguments, reversed(function.__defaults__ or ()), strict=False))
            cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
            kept.update((name, cell.cell_contents) for name, cell in cells)
            self._add_scope(kept, code.co_filename, code.co_firstlineno)

    @staticmethod
    def _file_of(kind: type) -> str | None:
        """The file that defines a class, if it is the user's."""
        module = sys.modules.get(kind.__module__)
        file = vars(module).get("__file__") if module else None
        return file if file and source.is_users(file) else None

    def _count(self, path: Path, value: object, items: int) -> None:
        self._found.setdefault((path.name, path.file, path.line), []).append((path, value, items))

    def _compare(self, key: Key, found: list[tuple[Path, object, int]]) -> None:
        """Instances of one class share a name, and are counted together."""
        items = sum(count for _, _, count in found)
        path, largest, count = max(found, key=lambda one: one[2])
        before = self._before.get(key)
        weight = Weight(largest) if count > SMALL or (before and items > before[0]) else None
        size = weight.bytes * items // max(count, 1) if weight else 0
        if before or len(self._before) < MOST_REMEMBERED:
            self._before[key] = items, size
        # A deque that has filled since the last census will grow no more.
        filled = before and items > before[0] and _most_items(largest) == count
        if before and (items < before[0] or filled):
            self._shrunk.append(path.name)
        elif before and weight and (items > before[0] or size > before[1] * 1.1):
            holds = item_kind(largest, weight.graph)
            holder = {"name": path.name[-120:], "items": items, "bytes": size, "holds": holds}
            on_gpu = Weight(largest, on_gpu=True).bytes if weight.uses_gpu else 0
            holder |= {"gpu_bytes": on_gpu * items // max(count, 1), "graph": weight.graph}
            holder |= {"shared": weight.shared, "cache": id(largest) in self._caches}
            self._grown.append((path, holder))
