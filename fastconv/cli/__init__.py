"""The `fastconv` command."""

from __future__ import annotations

import argparse
import math
import os
import sys
from collections.abc import Sequence

from .. import __version__
from . import bench, check, compile_models, fit, suite, sweep
from .output import print_message
from .session import NoGpuError, Session, Status

_COMMANDS = {
    "check": check,
    "bench": bench,
    "compile": compile_models,
    "sweep": sweep,
    "fit": fit,
    "suite": suite,
}


def main(argv: Sequence[str] | None = None) -> int:
    try:
        return int(run_command(argv))
    except KeyboardInterrupt:
        return 130


def run_command(argv: Sequence[str] | None) -> Status:
    parser = argparse.ArgumentParser("fastconv", description="Convolutions for PyTorch, in Triton.")
    parser.add_argument("--version", action="version", version=f"fastconv {__version__}")
    parser.set_defaults(jobs=1, seconds=math.inf)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        module.configure(commands.add_parser(name, help=module.__doc__, description=module.__doc__))
    args = parser.parse_args(argv)
    session = Session(args)
    try:
        _COMMANDS[args.command].run(args, session)
    except NoGpuError as reason:
        print_message(f"{reason}, so nothing is timed. `fastconv bench --dry-run 90` needs no GPU.")
    except BrokenPipeError:  # As after `| head`. Python would complain again when it flushes.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return Status.FAILED
    except (OSError, ValueError) as error:
        print(f"fastconv {args.command}: {error}", file=sys.stderr)
        return Status.REFUSED
    return session.report_status()
