"""Lists the interpreter and its packages with native code. It imports none of them."""

from __future__ import annotations

import contextlib
import json
import os
import re
import site
import sys
import sysconfig
from importlib import metadata, util
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from . import Notes

LIBRARY = re.compile(r"^([^,\n]+\.so)(?:,|$)", re.MULTILINE)
ON_TORCH = re.compile(r"torch\s*\(?\s*([<>=~][^;)]*)\)?\s*")
CUDA = re.compile(r"^cuda\b.*= *['\"](\d+)\.", re.MULTILINE)


def run(plan: dict[str, Any], notes: Notes) -> None:
    places = {name: place for name in plan["known"] if (place := _place(name))}
    packages: dict[str, dict[str, Any]] = {}
    for entry in dict.fromkeys(sys.path):
        for folder in _metadata_folders(entry):
            name = re.sub(r"[-_.]+", "_", folder.stem.partition("-")[0]).lower()
            # One with damaged metadata is no reason to pass over the rest.
            with contextlib.suppress(Exception):
                if name not in packages and (package := _describe(name, folder, places.get(name))):
                    packages[name] = package
    for name, place in places.items():
        if name not in packages:
            packages[name] = {"name": name, "files": _libraries_in(place), **_target(place.parent)}
    for name in set(plan["known"]) - set(places):
        packages.pop(name, None)
    conda = os.path.isdir(os.path.join(sys.prefix, "conda-meta"))
    python = {
        "executable": sys.executable,
        "version": sys.version.split()[0],
        "has_pip": _place("pip") is not None,
        "conda": sys.prefix if conda else None,
    }
    notes.add(python=python, cuda=_cuda(places.get("torch")), found=list(packages.values()))


def _place(module: str) -> Path | None:
    """The folder or file that an import would take. A folder with no `__init__` is a leftover."""
    with contextlib.suppress(ImportError, ValueError):
        spec = util.find_spec(module)
        if spec is not None and spec.origin and spec.has_location:
            origin = Path(spec.origin).absolute()
            return origin.parent if spec.submodule_search_locations else origin
    return None


def _metadata_folders(entry: str) -> list[Path]:
    """Newest first, since `pip install --target` leaves the old version's behind."""
    with contextlib.suppress(OSError):
        found = Path(entry).absolute().glob("*.*-info")
        return sorted(found, key=lambda folder: -folder.lstat().st_mtime)
    return []


def _describe(name: str, folder: Path, place: Path | None) -> dict[str, Any] | None:
    """`place` is where a known package is imported from, which may be another copy than this."""
    distribution = metadata.PathDistribution(folder)
    origin = json.loads(distribution.read_text("direct_url.json") or "{}")
    is_editable = bool(origin.get("dir_info", {}).get("editable"))
    if place and not is_editable and place.parent != folder.parent:
        return None
    listed = None if is_editable else distribution.read_text("RECORD")
    if listed is None:
        modules = (distribution.read_text("top_level.txt") or name).split()
        places = (_place(module) for module in modules if module.isidentifier())
        files = [file for each in places if each for file in _libraries_in(each)]
    else:
        inside = LIBRARY.findall(listed)
        modules = sorted({re.split("[./]", file)[0] for file in inside} - {""})
        files = [str(folder.parent / file) for file in inside]
    if not files and not place:
        return {"name": name, "files": []}
    requirements = map(ON_TORCH.fullmatch, distribution.requires or ())
    return {
        "name": name,
        "modules": modules,
        "version": distribution.version,
        "requires_torch": next((found[1].strip() for found in requirements if found), None),
        "installer": (distribution.read_text("INSTALLER") or "").strip() or None,
        "source": _source(origin),
        "is_editable": is_editable,
        "files": files,
        **_target(folder.parent),
    }


def _libraries_in(place: Path) -> list[str]:
    files = place.rglob("*.so") if place.is_dir() else [place] * (place.suffix == ".so")
    return sorted(map(str, files))


def _source(origin: dict[str, Any]) -> str | None:
    """The folder or repository that it was built from, as pip takes it, less any password."""
    url = urlsplit(origin.get("url", ""))
    if "dir_info" in origin:
        return unquote(url.path)
    if (repository := origin.get("vcs_info")) is None:
        return None
    if url.scheme != "ssh":
        url = url._replace(netloc=url.netloc.rpartition("@")[2])
    inside = f"#subdirectory={origin['subdirectory']}" if "subdirectory" in origin else ""
    return f"{repository['vcs']}+{url.geturl()}@{repository['commit_id']}{inside}"


def _target(root: Path) -> dict[str, str]:
    """A folder on PYTHONPATH hides what an ordinary install would put in place."""
    entries = [os.path.abspath(entry) for entry in sys.path]
    usual = sysconfig.get_path("platlib")
    earlier = entries[: entries.index(usual)] if usual in entries else []
    return {"target": str(root)} if str(root) in set(earlier) - {site.USER_SITE} else {}


def _cuda(torch: Path | None) -> int | None:
    with contextlib.suppress(OSError, ValueError):
        if torch and (found := CUDA.search((torch / "version.py").read_text(encoding="utf-8"))):
            return int(found[1])
    return None
