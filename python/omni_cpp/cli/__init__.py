"""The `omni-cpp` command. Results go to stdout, and progress and faults to stderr."""

from __future__ import annotations

import argparse
import io
import logging
import os
import pkgutil
import sys
from collections.abc import Sequence
from importlib import import_module
from types import ModuleType
from typing import NoReturn

from omni_cpp import Error, __version__


def _commands() -> dict[str, ModuleType]:
    """A command is a module of this package that has `add_arguments` and `run`."""
    names = [module.name for module in pkgutil.iter_modules(__path__)]
    modules = {name: import_module(f"{__name__}.{name}") for name in names}
    return {name: module for name, module in modules.items() if hasattr(module, "run")}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}; see {self.prog} --help\n")


def _discard_output() -> None:
    """So that the flush at exit does not fail again."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def make_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="omni-cpp", description="Run MiniCPM-o 4.5: it sees, hears and speaks.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, module in _commands().items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = make_parser().parse_args(arguments)
    logging.basicConfig(format="omni-cpp: %(message)s")
    logging.getLogger("omni_cpp").setLevel(logging.INFO)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # the terminal may lack the model's characters
    try:
        options.run(options)
        sys.stdout.flush()
    except Error as error:
        print("omni-cpp:", *str(error).splitlines(), file=sys.stderr)
        return 1
    except MemoryError:
        print("omni-cpp: out of memory; close other programs, or use less input", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("omni-cpp: interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:
        _discard_output()
        return 141
    except OSError as error:
        where = error.filename or "input or output failed"
        print(f"omni-cpp: {where}: {error.strerror or error}", file=sys.stderr)
        try:
            sys.stdout.flush()
        except OSError:
            _discard_output()
        return 1
    return 0
