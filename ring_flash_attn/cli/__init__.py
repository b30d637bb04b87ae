"""`python -m ring_flash_attn`. Each command is a module with `add_arguments` and `main`."""

import argparse
import importlib
import sys
from collections.abc import Sequence
from typing import NoReturn

import torch

_COMMANDS = {
    "check": "compare each rank's results with unsharded attention; run it under torchrun",
    "plan": "compare layouts and strategies for a workload, without a GPU",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:  # Or every rank would print a screen of usage.
        raise ValueError(f"{message} (see --help)")


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = _Parser(prog="python -m ring_flash_attn")
    commands = parser.add_subparsers(required=True)
    try:
        for name, summary in _COMMANDS.items():
            command = commands.add_parser(name, help=summary, description=summary)
            if name in argv[:1]:
                module = importlib.import_module(f".{name}", __package__)
                module.add_arguments(command)
                command.set_defaults(run=module.main, default_of=command.get_default)
        args = parser.parse_args(argv)
        return args.run(args)
    except (ValueError, BrokenPipeError, torch.OutOfMemoryError) as error:  # One line says it all.
        print(f"error: {error}", file=sys.stderr)
        return 2
