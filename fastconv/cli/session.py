"""What all commands share while they run: the schedule, the loop over outcomes, the exit status."""

from __future__ import annotations

import argparse
import enum
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

import torch
import triton
from tqdm import tqdm

from .. import __version__
from ..planning.device import DeviceProperties
from ..runtime.target import get_device_properties
from ..tuning import timing
from ..tuning.schedule import Schedule
from ..tuning.workers import Failure
from .output import print_message
from .results import Results


class Status(enum.IntEnum):
    OK = 0
    FAILED = 1
    REFUSED = 2
    #: The time limit expired before all work was done.
    UNFINISHED = 3


class NoGpuError(Exception):
    """The command times kernels, and there is no GPU to run them. That is not a failure."""


class Session:
    """One run of a command. Its subjects, such as layers or kernels, succeed, fail or time out."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.schedule = Schedule(torch.device("cpu"), args.jobs, time.monotonic() + args.seconds)
        self.failure_count = self.unfinished_count = 0
        self._args = args
        #: Cells of every row. A run resumes only from rows where they match.
        self._platform = {
            "torch": torch.__version__,
            "triton": triton.__version__,
            "fastconv": __version__,
        }

    def require_gpu(self) -> DeviceProperties:
        """Make `schedule` run on the GPU, and print the platform."""
        if (device := timing.find_gpu()) is None:
            if triton.knobs.runtime.interpret:
                raise NoGpuError("TRITON_INTERPRET is set")
            if torch.cuda.is_available():
                name = torch.cuda.get_device_name()
                raise NoGpuError(f"The {name} is not an NVIDIA GPU from Ampere on")
            raise NoGpuError("No GPU found")
        gpu = get_device_properties(device)
        self.schedule.device, self._platform["gpu"] = device, gpu.name
        cudnn_version = torch.backends.cudnn.version()
        self.print_platform(f"{gpu.name} (sm_{gpu.capability}), cuDNN {cudnn_version}")
        return gpu

    def print_platform(self, hardware: str = "no GPU") -> None:
        versions = "fastconv {fastconv}, torch {torch}, Triton {triton}".format(**self._platform)
        print_message(f"{versions}, {hardware}")

    def open_results(self, columns: Sequence[str], added: Sequence[str] = ()) -> Results:
        """The file of ``--out``."""
        return Results(self._args.out, columns, self._args.resume, added, self._platform)

    def iter_outcomes[Task, Result](
        self,
        outcomes: Iterable[tuple[Task, Result | Failure]],
        tasks: Collection[Task],
        get_subjects: Callable[[Task], Sequence[object]] = lambda task: [task],
    ) -> Iterator[tuple[Task, Result | Failure]]:
        """Yield `outcomes`, with a progress bar on a terminal, and report the failures among them.

        The subjects of each of `tasks` that gets no outcome count as unfinished.
        """
        self.unfinished_count += sum(len(get_subjects(task)) for task in tasks)
        for task, outcome in tqdm(outcomes, total=len(tasks), disable=None, leave=False):
            for subject in get_subjects(task):
                self.unfinished_count -= 1
                if isinstance(outcome, Failure):
                    self.report_failure(f"FAILED {subject}: {outcome.reason}")
            yield task, outcome

    def iter_successes[Task, Result](
        self, outcomes: Iterable[tuple[Task, Result | Failure]], *args: Any
    ) -> Iterator[tuple[Task, Result]]:
        """As `iter_outcomes`, without the failures."""
        for task, outcome in self.iter_outcomes(outcomes, *args):
            if not isinstance(outcome, Failure):
                yield task, outcome

    def report_failure(self, message: str) -> None:
        print_message(message)
        self.failure_count += 1

    def report_status(self) -> Status:
        if self.failure_count:
            print_message(f"Failures: {self.failure_count}")
        if self.unfinished_count:
            print_message(f"Left undone by the time limit: {self.unfinished_count}")
            return Status.UNFINISHED
        return Status.FAILED if self.failure_count else Status.OK
