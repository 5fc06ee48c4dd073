"""Tells the project's own files and frames from those of libraries."""

import functools
import os
import sys
from collections.abc import Collection
from types import FrameType

RUNNER = os.path.dirname(os.path.dirname(os.path.realpath(__file__)))
_LEDGER = os.path.join("agentdebug", "sdk", "")
_roots: list[str] = []


def set_roots(*roots: str) -> None:
    """Names the folders that hold the project. A file is named from the first of them that holds it."""
    _roots[:] = [os.path.join(os.path.realpath(root), "") for root in roots]
    project_name.cache_clear()


@functools.lru_cache(maxsize=20_000)
def project_name(file: str) -> str:
    """Returns the file's path inside the project, or an empty string if the file is not the project's own."""
    if file.startswith("<"):
        return ""
    path = os.path.realpath(file)
    for root in (root for root in _roots if path.startswith(root)):
        libraries = [os.path.realpath(prefix) for prefix in (sys.prefix, sys.base_prefix)] + [RUNNER]
        inside = any(path.startswith(os.path.join(folder, "")) and folder.startswith(root) for folder in libraries)
        name = path[len(root) :]
        return "" if inside or "-packages/" in name or _LEDGER in path else name
    return ""


def without_roots(text: str) -> str:
    """Removes the project's own location from a text, since that differs between a base and the checkout."""
    for root in _roots:
        text = text.replace(root.rstrip(os.sep), "")
    return text


def package_of(frame: FrameType) -> str:
    """Returns the top-level package whose code runs in the frame."""
    return str(frame.f_globals.get("__name__", "")).partition(".")[0]


def in_project(frame: "FrameType | None") -> bool:
    """Tells whether the frame runs the project's own code."""
    return frame is not None and bool(project_name(str(frame.f_globals.get("__file__") or "<>")))


def caller(skipping: Collection[str] = ()) -> "FrameType | None":
    """Returns the nearest frame that is neither the runner's nor in one of these packages."""
    frame: FrameType | None = sys._getframe(1)
    while frame and (package_of(frame) in skipping or package_of(frame) == __name__.partition(".")[0]):
        frame = frame.f_back
    return frame


def called_from(packages: Collection[str]) -> bool:
    """Tells whether any frame on the stack is in one of these packages."""
    frame: FrameType | None = sys._getframe(1)
    while frame and package_of(frame) not in packages:
        frame = frame.f_back
    return frame is not None


def imported_files() -> set[str]:
    """Returns the files of the project's modules that have been imported."""
    files = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
    return {project_name(file) for file in files if isinstance(file, str)} - {""}
