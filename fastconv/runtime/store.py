"""Tuned choices on disk: one JSON file for each GPU model and pair of torch and Triton versions.

A choice applies under any versions. Where files disagree, the running versions' own file wins, and
then the newest.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import re
import uuid
import warnings
from collections.abc import Mapping
from pathlib import Path

import torch
import triton

from ..legacy.tuning_keys import iter_legacy_keys
from ..planning import keys
from ..planning.device import DeviceProperties
from ..planning.measured import sanitize_filename
from ..problem import Pass, Problem
from . import context

FORMAT = 2
_VARIABLES = ("FASTCONV_CACHE_DIR", "XDG_CACHE_HOME")


def get_directory() -> Path:
    if configured_directory := os.environ.get("FASTCONV_CACHE_DIR"):
        return Path(os.path.expanduser(configured_directory))
    # Unlike Path.home(), expanduser does not raise for a user with no home.
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "fastconv")


def get_path(device_properties: DeviceProperties) -> Path:
    """The file that this process writes."""
    versions = f"torch{torch.__version__}-triton{triton.__version__}"
    return get_directory() / sanitize_filename(
        f"tuned{FORMAT}-{device_properties.name}-{versions}.json"
    )


def load_choices(device_properties: DeviceProperties) -> Mapping[str, str]:
    """The stored names, by key. A process reads the files once."""
    return _load_choices(device_properties, *map(os.environ.get, _VARIABLES))


def find_choice(problem: Problem, pass_: Pass, device_properties: DeviceProperties) -> str | None:
    """The name of the tuned configuration, if there is one."""
    if not (choices := load_choices(device_properties)):
        return None
    if name := choices.get(keys.format_key(problem, pass_)):
        return name
    legacy_keys = iter_legacy_keys(problem, pass_, keys.format_key)
    return next(filter(None, map(choices.get, legacy_keys)), None)


def save_choices(
    choices: Mapping[tuple[Problem, Pass], str], device_properties: DeviceProperties
) -> Path:
    """Add to the stored choices. Any number of processes may do so at once."""
    from filelock import FileLock  # Slow to import, and only writers need it.

    file = get_path(device_properties)
    file.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(file.with_suffix(".lock")):
        try:
            stored = _read_choices(file)
        except ValueError as error:
            backup_file = file.rename(file.with_suffix(f".damaged-{uuid.uuid4().hex[:8]}"))
            warnings.warn(
                f"{file} was damaged ({error}) and is kept as {backup_file}", stacklevel=2
            )
            stored = {}
        stored.update({keys.format_key(*key): name for key, name in choices.items()})
        temporary_file = file.with_suffix(".draft")
        with temporary_file.open("w", encoding="utf-8") as stream:
            json.dump({"format": FORMAT, "choices": stored}, stream, indent=1, sort_keys=True)
            stream.flush()
            os.fsync(stream.fileno())
        temporary_file.replace(file)
    reload_choices()
    return file


def reload_choices() -> None:
    """Make this process see the choices that others have stored."""
    _load_choices.cache_clear()
    context.invalidate()


def get_lock_path(name: str) -> Path:
    (directory := get_directory() / "locks").mkdir(parents=True, exist_ok=True)
    return directory / sanitize_filename(f"{name}.lock")


@functools.cache
def _load_choices(device_properties: DeviceProperties, *variables: str | None) -> dict[str, str]:
    """All files' choices, whose keys differ between formats. `variables` only key the cache."""
    own_file = get_path(device_properties)
    gpu = re.escape(sanitize_filename(device_properties.name))
    # Version 0.1.0 put its own version into the name.
    pattern = rf"tuned[1-{FORMAT}]-{gpu}-(fastconv[^-]+-)?torch.+\.json"
    versions = own_file.name.rpartition("-torch")[2]
    ranked_files = []
    with contextlib.suppress(OSError):
        for file in own_file.parent.iterdir():
            if re.fullmatch(pattern, file.name) and file.is_file():
                ranked_files.append(
                    (file == own_file, file.name.endswith(versions), file.stat().st_mtime, file)
                )
    choices: dict[str, str] = {}
    for *_, file in sorted(ranked_files):
        try:
            choices.update(_read_choices(file))
        except (OSError, ValueError) as error:
            message = f"fastconv cannot read its tuning results in {file} ({error})"
            warnings.warn(f"{message} and uses default plans", stacklevel=2)
    return choices


def _read_choices(file: Path) -> dict[str, str]:
    try:
        content = json.loads(file.read_text(encoding="utf-8-sig"))
    except (FileNotFoundError, NotADirectoryError):
        return {}
    match content:
        case {"format": format, "choices": dict(choices)} if format in range(1, FORMAT + 1):
            if all(isinstance(name, str) for name in choices.values()):
                return choices
    raise ValueError(f"not a tuning file of format 1 to {FORMAT}")
