import pytest


@pytest.fixture
def start(sessions):
    """Starts a session under `autoLease`, on a card of 8000 MiB that is all Python's part."""

    def start_session(slots=3, **options):
        return sessions.start_with(8000, slots, **{"autoLease": "true"} | options)

    return start_session
