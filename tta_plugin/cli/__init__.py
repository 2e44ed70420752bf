"""Runs the command line, and words its errors and warnings for it."""

import ast
import logging
import os
import re
import shlex
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import typer

from ..notices import TTAWarning
from .app import app

_OPTIONS = [
    each
    for command in typer.main.get_group(app).commands.values()
    for each in command.params
    if each.param_type_name == "option"
]
FLAGS = {each.name: each.opts[0] for each in _OPTIONS}
"""By the names of the Python interface."""
LISTS = {flag for each in _OPTIONS if (each.metavar or "").endswith("...") for flag in each.opts}
_ARGUMENT = re.compile(r"\b([a-z_]+)=(\.\.\.|'[^']*'|\[[^]]*\]|\d+)")
_PHRASES = {
    "prediction_length to TTAPredictor": "--horizon",
    "prediction_length": "--horizon",
    "future_df": "--future",
    "Call reset() or use a new predictor to go back in time, or update() to revise past values": (
        "Run tta-plugin reset on that series, or use a new --state, to go back in time"
    ),
    "a new predictor": "a new --state",
    "the frame": "the file",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status: 1 for an error, and 2 for a mistake in the command itself."""
    arguments = _with_repeated_flags(sys.argv[1:] if argv is None else argv)
    try:
        with _only_our_lines():
            return app(arguments, prog_name="tta-plugin", standalone_mode=False) or 0
    except typer.TyperException as error:
        print(f"tta-plugin: {error.format_message().rstrip('.')}. See --help.", file=sys.stderr)
        return 2
    except (KeyboardInterrupt, typer.Abort):
        return 130
    except Exception as error:
        kind = "" if isinstance(error, ValueError | OSError | ImportError) else f"{type(error).__name__}: "
        print(f"tta-plugin: {kind}{reworded(error)}", file=sys.stderr)
        return 1


def reworded(message: object) -> str:
    """On one line, with the arguments of the Python interface spelled as flags."""

    def as_flag(match: re.Match[str]) -> str:
        name, value = match.groups()
        if name not in FLAGS:
            return match[0]
        if value == "...":
            return FLAGS[name]
        values = ast.literal_eval(value) if value[0] == "[" else [value.strip("'")]
        return " ".join(f"{FLAGS[name]} {shlex.quote(str(each))}" for each in values)

    text = _ARGUMENT.sub(as_flag, " ".join(str(message).split()))
    for phrase, wording in _PHRASES.items():
        text = text.replace(phrase, wording)
    return text


def _with_repeated_flags(arguments: Sequence[str]) -> list[str]:
    """``--compare a b`` as ``--compare a --compare b``, which is the only form that typer knows."""
    repeated: list[str] = []
    flag = None
    for argument in arguments:
        if argument.startswith("-"):
            flag = argument if argument in LISTS else None
        elif flag and repeated[-1] != flag:
            repeated.append(flag)
        repeated.append(argument)
    return repeated


@contextmanager
def _only_our_lines() -> Iterator[None]:
    """Keep the other libraries' warnings, logs and progress bars off standard error."""
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    silenced = logging.root.manager.disable
    logging.disable()

    def show(message: Warning | str, category: type[Warning], *_: object, **__: object) -> None:
        if issubclass(category, TTAWarning):
            print(f"warning: {reworded(message)}", file=sys.stderr)

    try:
        with warnings.catch_warnings(action="default", category=TTAWarning):
            warnings.showwarning = show
            yield
    finally:
        logging.disable(silenced)
