"""A sample of ONNX's node tests. `python tests/onnx_node_cases.py` runs them all."""

import pytest
from onnx_node_cases import all_cases, outcome


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:Some functions will be slow")
def test_a_sample_is_right_or_refused():
    outcomes = {case.name: outcome(case) for case in all_cases()[::36]}
    assert not {name: why for name, (verdict, why) in outcomes.items() if verdict == "wrong"}
    assert sum(verdict == "passed" for verdict, _ in outcomes.values()) > 0.6 * len(outcomes)
