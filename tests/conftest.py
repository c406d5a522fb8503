import os

import pytest

# Tests run side by side, so threads that spin while they wait would only slow the others.
os.environ.setdefault("TVM_THREAD_POOL_SPIN_COUNT", "0")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

pytest.register_assert_rewrite("support")


@pytest.fixture(autouse=True)
def never_busy(monkeypatch):
    """For the same reason, the tuner would always find the machine busy."""
    monkeypatch.setattr("schedlib.tuning.racing.Race.is_disturbed", False)


@pytest.fixture
def registry(monkeypatch):
    """Schedules that a test registers are gone after it."""
    monkeypatch.setattr("schedlib.rules.registry._registered", {})


def pytest_collection_modifyitems(items):
    """The tuning tests are the longest. Started last, they would leave one worker idle."""
    items.sort(key=lambda item: item.path.parent.name != "tuning")
