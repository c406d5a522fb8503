import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_the_example_of_a_users_schedule_runs(registry, capsys):
    (code,) = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs/schedules.md").read_text(), re.DOTALL
    )
    exec(code, {})
    assert "rows=2 columns=16" in capsys.readouterr().out
