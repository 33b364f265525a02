"""Rewrites commands.md from the definitions in samebits.cli. Run it with `make docs`."""

import inspect
import re
import textwrap
from pathlib import Path

import click

from samebits.cli.main import samebits
from samebits.cli.settings import Settings

PAGE = Path(__file__).parent / "reference" / "commands.md"
MARKER = "<!-- `make docs` writes the rest from src/samebits/cli. -->\n"
HEAD = "| Option | Default | Meaning |\n|---|---|---|\n"
SHARED = ("--json", "--html", "--junit", "--github")
WHOLE = {"break_long_words": False, "break_on_hyphens": False}


def prose(text):
    """Help as Markdown, in which a flag, a pattern or a placeholder is code."""
    text = " ".join(text.split())
    return re.sub(r"`[^`]+`|'[^' ]*[*{-][^']*'|\{\w+\}|(?<![\w-])--[a-z][\w-]*|\S*[*<]\S*", code, text)


def code(match):
    return "`" + match[0].strip("`") + "`"


def row(option, context):
    names, text = option.get_help_record(context)
    default = re.search(r"\[default: (.*?)(?:; [^]]*)?\]", text)
    meaning = "The [pins](pins.md), with commas between them, or `all`." if "--pin" in option.opts else None
    meaning = meaning or prose(re.sub(r"\s+\[default: .*?\]", "", option.help or ""))
    cells = f"`{names}`", prose(default[1]) if default else "", meaning
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |\n"


def options_of(command):
    return [each for each in command.params if isinstance(each, click.Option) and not each.hidden]


def section(name, context):
    command = context.command
    usage = " ".join(["samebits", name, *command.collect_usage_pieces(context)])
    parts = [f"## {name}", f"```text\n{usage}\n```"]
    for paragraph in inspect.cleandoc(command.help).split("\n\n"):
        is_laid_out = paragraph.startswith("\b")
        parts.append(f"```text\n{paragraph[2:]}\n```" if is_laid_out else textwrap.fill(prose(paragraph), 120, **WHOLE))
    options = options_of(command)
    if rows := [row(option, context) for option in options if option.opts[0] not in SHARED]:
        parts.append(HEAD + "".join(rows).rstrip())
    if any(option.opts[0] in SHARED for option in options):
        parts.append("It takes the [options of reports](#options-of-reports).")
    return "\n" + "\n\n".join(parts) + "\n"


def page():
    root = click.Context(samebits)
    contexts = {name: click.Context(samebits.get_command(root, name)) for name in samebits.list_commands(root)}
    check = contexts["check"]
    shared = "".join(row(option, check) for option in options_of(check.command) if option.opts[0] in SHARED)
    keys = ", ".join(f"`{key}`" for key in sorted(Settings.__struct_encode_fields__))
    return "".join(
        [
            PAGE.read_text().partition(MARKER)[0] + MARKER,
            "\n" + textwrap.fill(f"The keys are {keys}.", 120, **WHOLE) + "\n",
            f"\n## Options of reports\n\n{HEAD}{shared}\n[Reports](reports.md) says more about each.\n",
            *(section(name, context) for name, context in contexts.items()),
        ]
    )


if __name__ == "__main__":
    PAGE.write_text(page())
