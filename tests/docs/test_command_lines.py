"""Every `samebits ...` command line and every flag in the manual is one that the program takes."""

import re
import runpy
import shlex

import click
import pytest
from manual import PAGES, ROOT, blocks, prose

from samebits.cli.main import samebits

ROOT_CONTEXT = click.Context(samebits)
COMMANDS = {name: samebits.get_command(ROOT_CONTEXT, name) for name in samebits.list_commands(ROOT_CONTEXT)}
OPTIONS = [option for command in COMMANDS.values() for option in command.params]
FLAGS = {"--help", "--version"} | {flag for option in OPTIONS for flag in option.opts + option.secondary_opts}
# Of torchrun, Docker, our pytest plugin and the users' own scripts.
FOREIGN = {"--nproc-per-node", "--rdzv-id", "--shm-size", "--samebits-update", "--token", "--out-dir", "--resume"}
OF_OTHER_PROGRAMS = ("install.md", "projects.md", "assumptions.md")
_CALL = re.compile(r"(?:^|^\$ |^ *(?:- )?run: |srun |-m |&& )samebits (.*)")


def spans(page):
    return [" ".join(span.split()) for span in re.findall(r"`([^`]+)`", prose(page))]


def command_lines(page):
    code = [text.replace("\\\n", " ") for language, text in blocks(page) if language in ("sh", "console", "yaml")]
    lines = [*spans(page), *"".join(code).splitlines()]
    return [call[1] for line in lines if (call := _CALL.search(line))]


def complaint(line):
    """What is wrong with it, if anything. Arguments may be left out, and capitals stand for a value."""
    lexer = shlex.shlex(line, posix=True, punctuation_chars="|&;<>")
    lexer.whitespace_split = True
    words = list(lexer)
    name, *words = words[: next((at for at, word in enumerate(words) if word[:1] in "|&;<>"), None)]
    if name not in COMMANDS:
        return None if name in ("--help", "--version", "COMMAND") else "no such command"
    command = COMMANDS[name]
    context = click.Context(command, **command.context_settings)
    for attempt in (words, [*words, "VALUE"]):  # as in "use `samebits run --record`"
        try:
            values, extra, _ = command.make_parser(context).parse_args(list(attempt))
        except click.UsageError as error:
            problem = error.message
            continue
        for option in command.params:
            value = values.get(option.name)
            is_typed = isinstance(option.type, click.types.IntParamType | click.types.FloatParamType | click.Choice)
            if is_typed and isinstance(value, str) and not value.isupper():
                option.type.convert(value, option, context)
        own = words[: words.index("--")] if "--" in words else words
        known = {flag for option in command.get_params(context) for flag in option.opts + option.secondary_opts}
        unknown = [
            word for word in own if word.startswith("--") and word.partition("=")[0] not in known and " " not in word
        ]
        return f"it does not take {unknown or extra}" if unknown or extra else None
    return problem


@pytest.mark.parametrize("page", PAGES)
def test_every_command_line_parses(page):
    assert {line: problem for line in command_lines(page) if (problem := complaint(line))} == {}


@pytest.mark.parametrize("line", ["chek", "check --step 3 -- python", "run --json -- python", "verify a b"])
def test_a_wrong_command_line_is_noticed(line):
    assert complaint(line)


@pytest.mark.parametrize("page", [page for page in PAGES if not page.endswith(OF_OTHER_PROGRAMS)])
def test_every_flag_that_stands_alone_exists(page):
    named = {flag[0] for span in spans(page) if (flag := re.match(r"--[a-z][\w-]*", span))}
    assert named - FLAGS - FOREIGN == set()


def test_the_reference_is_that_of_the_program():
    writer = runpy.run_path(str(ROOT / "docs" / "write_commands.py"))
    assert writer["PAGE"].read_text() == writer["page"](), "run make docs"


def test_ci_runs_the_test_command_of_the_readme():
    assert re.search(r"^make test\b", "".join(text for _, text in blocks("README.md")), re.MULTILINE)
    assert re.search(r"^make test\b", (ROOT / ".ci" / "run").read_text(), re.MULTILINE)
