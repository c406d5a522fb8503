import pytest


@pytest.fixture(autouse=True)
def briefly(monkeypatch):
    """No test here reads a time, so a few runs will do."""
    monkeypatch.setattr("schedlib.profiling.runs._SECONDS", 0)
    monkeypatch.setattr("schedlib.profiling.limits._SECONDS", 0)
