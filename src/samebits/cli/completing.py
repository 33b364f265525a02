"""Answers a shell that asks, in click's protocol, what may come next. It loads only the command that was typed."""

from __future__ import annotations

import contextlib
import importlib
import os
from collections.abc import Iterable, Mapping, Sequence

import click
from click.shell_completion import BashComplete, CompletionItem, FishComplete, ShellComplete, ZshComplete

from ..model.pins import ALL, PINS

VARIABLE = "_SAMEBITS_COMPLETE"
_FILES = {"FILE", "RECORD", "PATH"}  # metavars
# The options that take names from a catalogue, with where that is. All but --guarantee take commas.
_CATALOGUES = {
    "guarantee": ("..check.session", "GUARANTEES"),
    "vary": ("..check.baseline.vary", "VARIABLES"),
    "require": ("..testing.kernels.request", "REQUIRABLE"),
    "skip": ("..testing.kernels.request", "SKIPPABLE"),
}


class _Shell(ShellComplete):
    summaries: Mapping[str, str] = {}
    splits_at_equals = False

    def get_completions(self, args: list[str], incomplete: str) -> list[CompletionItem]:
        assert isinstance(self.cli, click.Group)
        if self.splits_at_equals:
            args, incomplete = [word for word in args if word != "="], "" if incomplete == "=" else incomplete
        if not args:
            return _options(self.cli, incomplete) if incomplete.startswith("-") else _words(self.summaries, incomplete)
        command = self.cli.get_command(click.Context(self.cli), args[0])
        return _suggestions(command, args[1:], incomplete) if command else []


class _Bash(_Shell, BashComplete):
    splits_at_equals = True


class _Zsh(_Shell, ZshComplete):
    pass


class _Fish(_Shell, FishComplete):
    # click's own script cuts a word at its first comma, and lists of pins have commas.
    source_template = """\
function %(complete_func)s
    set -l token (commandline -ct)
    for line in (env %(complete_var)s=fish_complete COMP_WORDS=(commandline -cp) COMP_CWORD="$token" %(prog_name)s)
        set -l item (string split --max 1 , -- $line)
        switch $item[1]
            case dir
                __fish_complete_directories $token
            case file
                __fish_complete_path $token
            case plain
                printf '%%s\\n' $item[2]
        end
    end
end
complete --no-files --command %(prog_name)s --arguments '(%(complete_func)s)'
"""

    def format_completion(self, item: CompletionItem) -> str:
        return f"{item.type},{item.value}" + (f"\t{item.help}" if item.help else "")


SHELLS: dict[str, type[_Shell]] = {"bash": _Bash, "zsh": _Zsh, "fish": _Fish}


def script(shell: str, program: click.Command) -> str:
    return SHELLS[shell](program, {}, "samebits", VARIABLE).source()


def answer(instruction: str, program: click.Command, summaries: Mapping[str, str]) -> str | None:
    """None for any other instruction than a question from one of our shells."""
    name, _, action = instruction.partition("_")
    if name not in SHELLS or action != "complete":
        return None
    shell = SHELLS[name](program, {}, "samebits", VARIABLE)
    shell.summaries = summaries
    return shell.complete()


def _suggestions(command: click.Command, before: Sequence[str], incomplete: str) -> list[CompletionItem]:
    valued = {
        flag: option
        for option in command.params
        if isinstance(option, click.Option) and not option.is_flag
        for flag in option.opts
    }
    takes_job = not command.context_settings.get("allow_interspersed_args", True)
    arguments, has_options, words = 0, True, iter(before)
    for word in words:
        if has_options and word in valued:
            if next(words, None) is None:
                return _values(valued[word], incomplete)
        elif has_options and word == "--":
            has_options = False
        elif not (has_options and word.startswith("-") and word != "-"):
            arguments += 1
            has_options = has_options and not takes_job  # what follows belongs to the job
    if has_options and incomplete.startswith("-"):
        flag, equals, value = incomplete.partition("=")
        if not equals:
            return _options(command, incomplete)
        items = _values(valued[flag], value) if flag in valued else []
        return [CompletionItem(f"{flag}={item.value}", help=item.help) for item in items if item.type == "plain"]
    if takes_job and not arguments and incomplete and (programs := _programs(incomplete)):
        return programs
    for argument in (param for param in command.params if isinstance(param, click.Argument)):
        if argument.nargs < 0 or (arguments := arguments - argument.nargs) < 0:
            if isinstance(argument.type, click.Choice):
                return _words(map(str, argument.type.choices), incomplete)
            return [] if argument.metavar == "[NAME]..." else [CompletionItem(incomplete, type="file")]
    return []


def _options(command: click.Command, incomplete: str) -> list[CompletionItem]:
    options = (param for param in command.get_params(click.Context(command)) if isinstance(param, click.Option))
    flags = {flag: option.help or "" for option in options for flag in (*option.opts, *option.secondary_opts)}
    return _words({flag: text.split(". ")[0].rstrip(".") for flag, text in flags.items()}, incomplete)


def _values(option: click.Option, incomplete: str) -> list[CompletionItem]:
    if option.metavar in _FILES or option.metavar == "DIR":
        return [CompletionItem(incomplete, type="dir" if option.metavar == "DIR" else "file")]
    if option.name == "pin":
        return _next_in_list([*PINS, ALL], incomplete)
    if option.name not in _CATALOGUES:
        return []
    module, name = _CATALOGUES[option.name]
    names = getattr(importlib.import_module(module, __package__), name)
    return _next_in_list(names, incomplete) if option.multiple else _words(list(names), incomplete)


def _next_in_list(names: Iterable[str], incomplete: str) -> list[CompletionItem]:
    *chosen, _ = incomplete.split(",")
    return _words((",".join([*chosen, name]) for name in names if name not in chosen), incomplete)


def _programs(incomplete: str) -> list[CompletionItem]:
    found: set[str] = set()
    for folder in os.get_exec_path():
        with contextlib.suppress(OSError):
            names = (name for name in os.listdir(folder) if name.startswith(incomplete) and name.isprintable())
            found.update(name for name in names if os.access(os.path.join(folder, name), os.X_OK))
    return _words(sorted(found), incomplete)


def _words(words: Iterable[str], incomplete: str) -> list[CompletionItem]:
    """If `words` is a mapping, its values describe them."""
    helps = words if isinstance(words, Mapping) else {}
    return [CompletionItem(word, help=helps.get(word)) for word in words if word.startswith(incomplete)]
