"""The manual's code runs as it is written, with small budgets."""

import pkgutil
import re
import runpy
import shlex
from pathlib import Path

import pytest
from support import HOST, check_matmul, forget_log_handlers, free_port, matmul

import schedlib
from schedlib.cli import command_parser

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
# These have tests of their own. Most need something set up.
APART = ("boards.md", "calls.md", "deploying.md", "tutorial.md")


def blocks(name, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[name].read_text(), re.DOTALL)


def run_page(name, **given):
    """From a file, since TVMScript reads its own source."""
    Path("page.py").write_text("\n".join(blocks(name, "python")))
    return runpy.run_path("page.py", given)


@pytest.fixture(autouse=True)
def sandbox(tmp_path, monkeypatch, registry):
    monkeypatch.chdir(tmp_path)
    tune = schedlib.tune
    monkeypatch.setattr(schedlib, "tune", lambda *a, **k: tune(*a, **k | {"max_trials": 2}))


@pytest.mark.parametrize("name", [n for n in PAGES if n not in APART and blocks(n, "python")])
def test_a_pages_code_runs(name, capsys):
    run_page(name)
    assert re.search("default|tuned", capsys.readouterr().out)


@pytest.mark.long
def test_the_tutorial_runs_and_its_profiles_say_what_it_claims(capsys):
    page = run_page("tutorial.md")
    slow = " ".join(page["slow"].findings("main"))
    assert "is scalar" in slow and ("one thread" in slow or HOST.attrs["num-cores"] == 1)
    assert page["fast"].findings("main") == [] and page["tuned"]["main"].schedule == "tuned tiled"
    assert re.search("spills.*verified", capsys.readouterr().out, re.DOTALL)
    assert "Roofline" in Path("profile.html").read_text()


@pytest.mark.long
@pytest.mark.xdist_group("stock")  # Each worker that runs one spends a minute on imports.
def test_the_stock_tuner_with_our_parts():
    forget_log_handlers()
    tuned = run_page("calls.md", func=matmul(96, 96, 96))["tuned"]
    assert schedlib.explain(tuned)[0].origin == "tuned"
    check_matmul(tuned)


def test_the_call_for_a_board_gets_as_far_as_the_tracker(monkeypatch):
    monkeypatch.setenv("TVM_TRACKER_HOST", "127.0.0.1")
    monkeypatch.setenv("TVM_TRACKER_PORT", str(free_port()))
    with pytest.raises(schedlib.SchedlibError, match="No RPC tracker"):
        run_page("boards.md", schedlib=schedlib, mod=matmul(8, 8, 8))


def test_every_command_parses():
    lines = [line for name in PAGES for block in blocks(name, "sh") for line in block.splitlines()]
    commands = [shlex.split(line, comments=True) for line in lines if line.startswith("schedlib ")]
    assert commands and all(command_parser().parse_args(words[1:]).run for words in commands)


def test_todays_names_exist():
    rows = re.findall(r"^\|.*\|(.*)\|$", PAGES["older-tvm.md"].read_text(), re.MULTILINE)
    names = re.findall(r"`((?:tvm|schedlib)\.[\w.]+)`", " ".join(rows))
    assert len(names) > 20 and all(map(pkgutil.resolve_name, names))


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_somewhere(name):
    prose = re.sub(r"```.*?```", "", PAGES[name].read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        text = (PAGES[name].parent / path if path else PAGES[name]).read_text()
        headings = re.findall(r"^#+ (.*)", text.lower(), re.MULTILINE)
        assert not anchor or anchor in [
            re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings
        ]
