"""Flags, made from the declared options."""

import sys
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import click

from daskslurm.errors import UsageError
from daskslurm.settings import kinds, other_names
from daskslurm.settings.options import OPTIONS, Option, flag

F = TypeVar("F", bound=Callable[..., Any])
# Words after the first one that is no flag belong to the command.
TAKES_COMMAND = {"allow_interspersed_args": False}


def _decorator(name: str, option: Option) -> Callable[[F], F]:
    names = [flag(name), *filter(None, [option.short])]
    help = option.help + (f"  [default: {option.shown_default}]" if option.shown_default else "")
    if option.kind is kinds.BOOLEAN:
        return click.option(*names, name, is_flag=True, default=None, help=help)

    def complete(context: click.Context, parameter: click.Parameter, typed: str) -> list[Any]:
        from click.shell_completion import CompletionItem

        if option.kind is kinds.PATH:
            return [CompletionItem(typed, type="file")]
        return [choice for choice in option.kind.choices if choice.startswith(typed)]

    kind = option.kind
    return click.option(*names, name, metavar=kind.metavar, multiple=kind.repeats, help=help, shell_complete=complete)


def add(names: Iterable[str]) -> Callable[[F], F]:
    def decorate(function: F) -> F:
        for name in reversed(list(names)):
            function = _decorator(name, OPTIONS[name])(function)
        return function

    return decorate


def of(verb: str) -> list[str]:
    return [name for name, option in OPTIONS.items() if option.verb == verb]


def given(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None and value != ()}


def job_and_command(words: tuple[str, ...], verb: str, is_name: Callable[[str], bool]) -> tuple[str | None, list[str]]:
    """Split `[JOB] -- COMMAND...`, of which click has dropped a `--` that came first."""
    from daskslurm.jobs import lookup

    first = words[0] if words else ""
    before_dashes = words[1:2] == ("--",) and sys.argv[-len(words) - 1 : -len(words)] != ["--"]
    named = lookup.is_id(first) or (before_dashes and (first[:1].isdigit() or is_name(first)))
    argv = list(words[1:] if named else words)
    if not (argv := argv[1:] if argv[:1] == ["--"] else argv):
        raise UsageError("no command was given", f"write it after --, as in `daskslurm {verb} -- hostname`")
    return first if named else None, argv


def unknown(error: click.NoSuchOption) -> str:
    name = error.option_name
    if equivalent := other_names.equivalent(name):
        return f"there is no option {name}; {equivalent}"
    if error.ctx and error.ctx.command.name == "submit":
        return f"{error.format_message()} If it is sbatch's, pass it and its value as --sbatch-arg='{name} ...'."
    return error.format_message()
