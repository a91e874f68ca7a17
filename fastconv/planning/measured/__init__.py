"""What committed timings say about each GPU model. `fastconv fit` writes the files beside this one.

They are part of the package, so the defaults that follow from them are the same in every run.
"""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

DIRECTORY = Path(__file__).parent


class MeasuredData(NamedTuple):
    #: The name of the fastest configuration of each timed pass, by `keys.format_key`.
    choices: Mapping[str, str] = {}
    #: The cost model's constants that were fitted to the timings.
    constants: Mapping[str, float] = {}


def sanitize_filename(name: str) -> str:
    return re.sub(r"[^\w.+-]+", "_", name)


def get_path(gpu_name: str, directory: Path) -> Path:
    return directory / f"{sanitize_filename(gpu_name)}.json"


@functools.cache
def load_data(gpu_name: str) -> MeasuredData:
    """Empty for a GPU model that has no file."""
    path = get_path(gpu_name, DIRECTORY)
    return MeasuredData(**json.loads(path.read_bytes())) if path.is_file() else MeasuredData()
