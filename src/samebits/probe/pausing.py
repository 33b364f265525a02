"""Waits without `time.sleep`, which the pin `clock` would take for the user's."""

from select import select


def pause(seconds: float) -> None:
    select((), (), (), seconds)
