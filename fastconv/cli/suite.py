"""Take a GPU machine through the benchmarks, the sweep, the checks and the tests, resumably."""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import io
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import TextIO

from ..bench.layers import DEFAULT_LAYERS
from . import options, sanitizer
from .output import print_message, print_table
from .session import Session, Status

#: The timeout for one run of a part. With startup and shutdown it stays under eight minutes.
PART_TIMEOUT_SECONDS = 450.0
#: A part that is unfinished after this many runs is left for the next invocation.
_MAX_ROUNDS = 8
_BOTH = "--pass train forward"
_BACKEND = "--variants eager compile backend --compile-mode default"
_THREE_MODELS = "bench --model resnet50 mobilenet_v2 efficientnet_b0"
_MODELS = f"{_THREE_MODELS} convnext_tiny"
#: In order of priority. A part's output files are named after it.
PARTS = {
    "overview": f"{_THREE_MODELS} --layout channels_last {_BACKEND}",
    "profile": f"{_THREE_MODELS} --profile --chart {{name}}.png",
    "models": _MODELS,
    "models_batch32": f"{_MODELS} --batch 32 --layout channels_last",
    "models_batch1": f"{_MODELS} --batch 1 --layout channels_last --mode inference",
    "vae": "bench --model sd_vae_decoder --mode inference",
    "video": f"bench --model wan_decoder cogvideox_decoder --mode inference {_BACKEND}",
    "nnunet": f"bench --model nnunet {_BACKEND}",
    "volumes": f"bench --layers {{data}}/volumes.csv {_BOTH}",
    "channels_last": f"bench --layout channels_last {_BOTH}",
    "sweep_channels_last": "sweep --layout channels_last",
    "sweep_fused": "sweep --epilogue batch_norm residual",
    "sweep": "sweep",
    "check": "check",
    **dict.fromkeys(sanitizer.TOOLS, ""),
    "tests": "",
    "layers": f"bench {_BOTH} --chart {{name}}.png",
    "signals": f"bench --layers {{data}}/signals.csv {_BOTH}",
    "dtypes": f"bench --dtype float16 float32 {_BOTH}",
    "batch1": f"bench --batch 1 {_BOTH}",
}


def configure(parser: argparse.ArgumentParser) -> None:
    help = "for the results; name it again to resume"
    parser.add_argument("output_directory", type=Path, help=help)
    options.add_multi_choice(parser, "--parts", PARTS, default=list(PARTS))
    parser.add_argument("--tests", type=Path, default=Path("tests"), help="a checkout's tests")
    options.add_limits(parser)


def run(args: argparse.Namespace, session: Session) -> None:
    session.require_gpu()
    if "tests" in args.parts and not args.tests.is_dir():
        raise ValueError(f"{args.tests} is not a directory: give --tests, or other --parts")
    if "tests" in args.parts and importlib.util.find_spec("pytest_reportlog") is None:
        raise ValueError(
            'the tests need pytest-reportlog: pip install -e ".[test]", or give --parts'
        )
    args.output_directory.mkdir(parents=True, exist_ok=True)
    missing = {
        name: software for name in args.parts if (software := _find_missing_dependency(name))
    }
    files = {n: args.output_directory / f"{n}.status" for n in args.parts if n not in missing}
    states = {name: _read_status(file) for name, file in files.items()}
    # Parts that have never run go before those that timed out.
    for name in sorted(files, key=lambda name: files[name].exists()) * _MAX_ROUNDS:
        seconds = min(session.schedule.seconds_left, PART_TIMEOUT_SECONDS)
        if seconds > 0 and states[name] is Status.UNFINISHED:
            with (
                files[name].with_suffix(".log").open("a", encoding="utf-8") as log,
                contextlib.redirect_stdout(_Tee(sys.stdout, log)),
            ):
                print_message(f"== {name}")
                states[name] = _run_part(name, seconds, args)
            files[name].write_text(states[name].name)
    rows = [[name, state.name.lower()] for name, state in states.items()]
    rows += [[name, f"skipped, since {missing[name]} is not installed"] for name in missing]
    print_table(f"Results are in {args.output_directory}", ["part", "state"], rows, text_columns=2)
    session.failure_count += sum(s in (Status.FAILED, Status.REFUSED) for s in states.values())
    session.unfinished_count += sum(state is Status.UNFINISHED for state in states.values())


def _find_missing_dependency(name: str) -> str:
    """The optional software that a part needs and does not find."""
    if name in sanitizer.TOOLS and sanitizer.find_executable() is None:
        return "compute-sanitizer"
    needs_diffusers = name in ("vae", "video")
    return "diffusers" if needs_diffusers and not importlib.util.find_spec("diffusers") else ""


def _read_status(file: Path) -> Status:
    """A part that was refused, for a missing package perhaps, is tried again."""
    name = file.read_text().strip() if file.exists() else ""
    return Status[name] if name in ("OK", "FAILED") else Status.UNFINISHED


def _run_part(name: str, seconds: float, args: argparse.Namespace) -> Status:
    from . import run_command  # A top-level import would be circular.

    stem = args.output_directory / name
    if name == "tests":
        return _run_tests(args, stem.with_suffix(".jsonl"), seconds)
    if name in sanitizer.TOOLS:
        return _run_process(sanitizer.make_command(name), seconds, sanitizer.ENVIRONMENT)[0]
    argv = [word.format(name=stem, data=DEFAULT_LAYERS.parent) for word in PARTS[name].split()]
    if argv[0] == "sweep":
        argv.append(f"--timings={args.output_directory / 'timings.jsonl'}")
    if argv[0] != "check":
        argv += [f"--out={stem}.csv", *["--resume"] * ("--profile" not in argv)]
    return run_command([*argv, f"--seconds={seconds}", f"--jobs={args.jobs}"])


def _run_tests(args: argparse.Namespace, log_file: Path, seconds: float) -> Status:
    """Run the tests that `log_file` does not have yet, and add pytest's reports to it."""
    deadline, run_file = time.monotonic() + seconds, log_file.with_suffix(".last.jsonl")
    command = [sys.executable, "-m", "pytest", "-q", "--rootdir=."]
    command.append("--continue-on-collection-errors")  # One file must not stop the others.
    status, targets = Status.OK, [str(args.tests)]
    if finished := {r["nodeid"] for r in _read_reports(log_file) if r.get("when") == "teardown"}:
        status, text = _run_process([*command, "--collect-only", *targets], seconds, {}, quiet=True)
        test_ids = text.partition("\n\n")[0].splitlines()
        targets = [test_id for test_id in test_ids if "::" in test_id and test_id not in finished]
    if targets:
        target_file = log_file.with_suffix(".txt")
        target_file.write_text("\n".join(targets), encoding="utf-8")
        command += [f"--report-log={run_file}", "--report-log-exclude-logs-on-passed-tests"]
        if args.jobs > 1 and importlib.util.find_spec("xdist"):
            command.append(f"-n{min(args.jobs, 8)}")  # Each process holds memory on the GPU.
        run_file.write_text("")
        try:
            status, _ = _run_process([*command, f"@{target_file}"], deadline - time.monotonic(), {})
        finally:
            with log_file.open("ab") as file:
                file.write(b"\n" + run_file.read_bytes())
    failed = {r["nodeid"] for r in _read_reports(log_file) if r.get("outcome") == "failed"}
    print_message(f"{len(failed)} tests failed. {log_file} has each test's report.")
    return max(status, Status.FAILED) if failed else status


def _read_reports(log_file: Path) -> list[dict[str, str]]:
    reports = []
    for line in log_file.read_bytes().splitlines() if log_file.exists() else ():
        with contextlib.suppress(ValueError):  # The last line of a run that was killed.
            reports.append(json.loads(line))
    return [report for report in reports if isinstance(report, dict)]


def _run_process(
    command: list[str], seconds: float, environment: dict[str, str], quiet: bool = False
) -> tuple[Status, str]:
    """A program's status, and its output, which is printed unless `quiet`."""
    process = subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        env={**os.environ, **environment},
        start_new_session=True,
    )
    try:
        text = process.communicate(timeout=seconds)[0]
        if not quiet:
            print_message(text)
        return Status.FAILED if process.returncode else Status.OK, text
    except subprocess.TimeoutExpired:
        print_message("The time limit stopped this part.")
        return Status.UNFINISHED, ""
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.communicate()


class _Tee(io.TextIOBase):
    def __init__(self, *streams: TextIO) -> None:
        self._streams = streams

    def write(self, text: str) -> int:
        for stream in self._streams:
            stream.write(text)
            stream.flush()
        return len(text)
