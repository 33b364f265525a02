"""Reads the stacks that faulthandler dumps when a probed process is asked where it is."""

from __future__ import annotations

import re


def main_thread_in(dump: str) -> tuple[tuple[str, int, str], ...]:
    """File, line and function, innermost first, from the last of faulthandler's dumps."""
    frames = re.findall(r'File "(.*)", line (\d+) in (.*)', dump.strip().split("\n\n")[-1])
    return tuple((_unescape(file), int(line), function) for file, line, function in frames)


def _unescape(name: str) -> str:
    """faulthandler writes ASCII."""
    return re.sub(r"\\(?:x(\w\w)|u(\w{4})|U(\w{8}))", lambda match: chr(int(match[0][2:], 16)), name)
