"""Finds lines in the job's own source."""

import functools
import os
import re
import tokenize
from collections.abc import Iterator
from types import FrameType

_PYTHON = os.path.dirname(os.__file__) + os.sep
_PART = r"(?:\.\w+|\[[^\]]*\]|\.setdefault\(.*?\))*"
_ADDS = r"(?:append|appendleft|extend|add|insert|update|put|put_nowait|setdefault|push|write)"
LONGEST_CODE = 200


def is_users(file: str) -> bool:
    installed = "site-packages" in file or "dist-packages" in file or file.startswith("<frozen")
    return not installed and not file.startswith(_PYTHON) and not is_ours(file)


def is_ours(file: str) -> bool:
    """A `run` inside a `fit` has two agents."""
    return "/oomless-agent-" in file


def innermost_user_line(frame: FrameType | None) -> tuple[str, int] | None:
    """In a job that is all installed packages, the innermost line outside torch and Python."""
    installed = None
    while frame is not None:
        file = frame.f_code.co_filename
        if is_users(file) and "/bin/" not in file:
            return file, frame.f_lineno
        if installed is None and "-packages/" in file and "-packages/torch/" not in file:
            installed = file, frame.f_lineno
        frame = frame.f_back
    return installed


@functools.cache
def is_outside_torch(file: str) -> bool:
    return is_users(file) or ("-packages/" in file and "-packages/torch/" not in file)


def innermost_line_outside_torch(frame: FrameType | None) -> tuple[str, int] | None:
    while frame is not None and not is_outside_torch(frame.f_code.co_filename):
        frame = frame.f_back
    return frame and (frame.f_code.co_filename, frame.f_lineno)


@functools.lru_cache(maxsize=16)
def _lines(file: str) -> list[str]:
    if not os.path.isfile(file):
        return []
    with tokenize.open(file) as text:
        return text.read().split("\n")


def location(file: str, line: int) -> dict[str, object]:
    lines = _lines(file)
    code = lines[line - 1].strip() if 0 < line <= len(lines) else ""
    return {"file": file, "line": line, "code": code if 0 < len(code) <= LONGEST_CODE else None}


def _enclosing(file: str, line: int) -> Iterator[str]:
    """A line, and then the heads of the blocks that it is in."""
    indent = None
    for text in reversed(_lines(file)[:line]):
        depth = len(text) - len(text.lstrip())
        if text.strip() and (indent is None or depth < indent):
            indent = depth
            yield text.strip()


def function_at(file: str, line: int) -> str | None:
    definitions = (re.match(r"(?:async )?def (\w+)", text) for text in _enclosing(file, line))
    return next((definition[1] for definition in definitions if definition), None)


def ends_a_while(file: str, line: int) -> bool:
    """Whether a line is the condition of a `while`, or of a `break` from one."""
    heads = [*_enclosing(file, line)]
    loop = next((text for text in heads if text.startswith(("while ", "for ", "def "))), "")
    breaks = any(re.search(r"\bbreak\b", text) for text in _lines(file)[line - 1 : line + 1])
    return loop.startswith("while ") and (breaks or loop is heads[0])


def line_that_adds(
    names: tuple[str, ...], places: list[tuple[str, int]], or_sets: bool = False
) -> tuple[str, int] | None:
    """The line that most likely adds to a variable or, with `or_sets`, that assigns it.

    `names` is its path, innermost first. Each place is a file and the line to search from.
    """
    words = [re.escape(name) for name in names]
    adds = [
        rf"\b{word}\b['\"]?\]?{_PART}(?:\.{_ADDS}\(|\s*[+|]=)"
        rf"|\b{word}\b{_PART}\[.*\]\s*=[^=]|\b{word}\s*=[^=].*\b{word}\b"
        for word in words
    ]
    sets = [rf"^[\s\w.,]*\b{word}\b[\s\w.,]*=[^=]" for word in words[:1] if or_sets]
    # Failing that: a cached function's definition, or a call that is handed the variable.
    mentions = [rf"\bdef {word}\(|\(.*\b{word}\b|\b{word}\b{_PART}\(" for word in words]
    for pattern in map(re.compile, adds + sets + mentions):
        for file, first in places:
            lines = _lines(file)
            order = [*range(first - 1, len(lines)), *range(min(first - 1, len(lines)))]
            found = [at + 1 for at in order if pattern.search(lines[at].partition("#")[0])]
            if found:
                return file, min(found, key=lambda line: function_at(file, line) == "__init__")
    return None
