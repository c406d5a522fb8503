"""Work dirs that released versions wrote. They must load, whole, for ever. Never edit them."""

from pathlib import Path

import pytest
from support import IS_X86, check_against

import schedlib
from schedlib.database.work_dir import RECORDS, WorkDir

FORMATS = sorted(Path(__file__).parent.glob("format-*"))


@pytest.mark.parametrize("path", FORMATS, ids=lambda path: path.name)
def test_every_record_replays_and_the_winners_are_right(path):
    with WorkDir(path) as work_dir:
        assert len(work_dir.records()) == len((path / RECORDS).read_bytes().splitlines())
        assert all(work_dir.replay(record) is not None for record in work_dir.records())
        winners = {final.winner for final in work_dir.journal.finals}
        knobs = [r.recipe.knobs for r in work_dir.records() if r.trial in winners]
        funcs = [workload.func for workload in work_dir.workloads.values()]
    assert len(knobs) == len(funcs) == 3
    for func in funcs:
        loaded = schedlib.load_tuning(func, path, strict=True)
        assert schedlib.explain(loaded)[0].knobs in knobs
        if IS_X86:
            check_against(loaded, func)
