"""Reads the manual: its pages, their code blocks, and the sessions that its `console` blocks show."""

import re
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", *sorted(str(path.relative_to(ROOT)) for path in (ROOT / "docs").rglob("*.md"))]

_BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
_STATUSES = {"same": 0, "healthy": 0, "different": 1, "faulty": 1, "inconclusive": 3}
# These paragraphs and rows go on with measurements of the machine, or of chance. Only their beginning must be there.
_MEASURED_PARAGRAPH = re.compile(r"^(At step \d+,|The program changed \(.*?\)|Intervals are for).*(?:\n.+)*", re.M)
_LABELS = "size|node|time|lost|on|varied|(?:backward, )?(?:fast|invariant)"
_MEASURED_ROW = re.compile(rf"^( *)(Cost:|(?:{_LABELS})(?=  )|[\w, ]+  yes:).*(?:\n\1     .*)*", re.M)
_MEASURED = r"\b[0-9a-f]{16}\b|\b\d+\.\d+(?:e-?\d+)?|\b\d+ threads?\b"
_ANY = r"[\s\S]*?"


def blocks(page):
    """Pairs of language and text."""
    return _BLOCK.findall((ROOT / page).read_text())


def prose(page):
    return _BLOCK.sub("", (ROOT / page).read_text())


@dataclass(frozen=True)
class Shown:
    """A command after `$`, and the part of its standard output that stands under it. `...` leaves lines out."""

    command: str
    output: str

    @property
    def status(self):
        if self.command == "samebits demo":  # finding its bug is its success
            return 0
        if own := re.search(r"^Exit status (\d+)", self.output, re.MULTILINE):
            return int(own[1])
        verdict = re.search(rf"^(?:E .*Error: )?({'|'.join(_STATUSES)}): ", self.output, re.MULTILINE)
        return _STATUSES[verdict[1]] if verdict else 0

    def first_line_missing_from(self, output):
        """Lines must follow each other as shown, wherever they are wrapped."""
        pattern, stable = "", _MEASURED_ROW.sub(r"\1\2\n...", _MEASURED_PARAGRAPH.sub(r"\1\n...", self.output))
        for line in filter(str.strip, stable.splitlines()):
            pattern += _ANY if line.strip() == "..." else _words(line)
            if not re.search(pattern, output + "\n"):
                return line
        return None


def _words(text):
    stable = (r"\s+".join(map(re.escape, re.split(r"\s+", part))) for part in re.split(_MEASURED, text.strip()))
    return r"\S+(?:\s+threads?)?".join(stable) + r"(?:\s+|(?=[,.]))"


def session(page):
    """All that a page shows, in order. It is meant for one copy of examples/."""
    text = "".join(text for language, text in blocks(page) if language == "console")
    assert text.startswith("$ ") or not text, f"{page} shows output without its command"
    return [Shown(*part.split("\n", 1)) for part in re.split(r"^\$ ", text, flags=re.MULTILINE)[1:]]
