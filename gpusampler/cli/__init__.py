"""The command line. Each command is a module with `configure(parser)` and `run(args)`."""

from __future__ import annotations

import argparse
import functools
import os
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

import gpusampler
from gpusampler.cli import analyze, info, preview
from gpusampler.cli.arguments import UsageError

_COMMANDS = {"info": info, "analyze": analyze, "preview": preview}
_FAILED, _USAGE, _INTERRUPTED, _BROKEN_PIPE = 1, 2, 130, 141
_EXPECTED = (ValueError, TypeError, OSError, ImportError, RuntimeError, UsageError)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        _say(self.prog, "error", f"{message} (see {self.prog} --help)")
        raise SystemExit(_USAGE)


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit code."""
    args = _parser().parse_args(argv)
    say = functools.partial(_say, f"gpusampler {args.command}")
    if reconfigure := getattr(sys.stdout, "reconfigure", None):
        reconfigure(errors="backslashreplace")  # a name that the terminal cannot show must not end the run
    try:
        with warnings.catch_warnings():
            if not args.traceback:
                warnings.showwarning = lambda message, *_, **__: say("warning", str(message))
            code: int = _COMMANDS[args.command].run(args)
        sys.stdout.flush()
        return code
    except (Exception, KeyboardInterrupt) as error:
        if args.traceback:
            raise
        if isinstance(error, KeyboardInterrupt):
            say("error", "interrupted")
            return _INTERRUPTED
        if isinstance(error, BrokenPipeError) and _reader_has_left():
            return _BROKEN_PIPE
        plain = isinstance(error, _EXPECTED) and str(error)
        say("error", plain or f"{type(error).__name__}: {error} (--traceback shows where)")
        return _USAGE if isinstance(error, UsageError) else _FAILED


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="gpusampler",
        description="Index samplers for distributed PyTorch training, computed on the GPU.",
        epilog="Each command has its own --help.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"gpusampler {gpusampler.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, title="commands")
    for name, module in _COMMANDS.items():
        command = commands.add_parser(
            name,
            help=module.SUMMARY,
            description=module.DESCRIPTION,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        module.configure(command)
        command.add_argument("--traceback", action="store_true", help="show where an error came from")
    return parser


def _say(program: str, kind: str, message: str) -> None:
    # One write, so that the lines of several ranks do not run together.
    sys.stderr.write(f"{program}: {kind}: {' '.join(filter(None, map(str.strip, message.splitlines())))}\n")


def _reader_has_left() -> bool:
    """Tell whether stdout is a closed pipe, as after `| head`, and if so keep Python from flushing it."""
    try:
        sys.stdout.write("\n")
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return True
    return False
