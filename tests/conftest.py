import pytest

pytest.register_assert_rewrite("support")


@pytest.fixture
def registry(monkeypatch):
    """Schedules that a test registers are gone after it."""
    monkeypatch.setattr("schedlib.rules.registry._registered", {})
