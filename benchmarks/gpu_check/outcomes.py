"""How a check can end."""

HELD = "held"
FAILED = "FAILED"  # It ran to its end, and the assumption is false on this card.
SKIPPED = "skipped"  # A library or a driver's call is missing, or does not support this GPU.
CRASHED = "CRASHED"
TIMED_OUT = "TIMED OUT"
NOT_RUN = "NOT RUN"  # The whole run's time was spent.


class Unavailable(Exception):
    """A check cannot run on this host, so it is skipped."""


def summary(error):
    """One line: the libraries add pages of advice."""
    return f"{type(error).__name__}: {error}".splitlines()[0]
