"""The benchmarks' rows run, their data file keeps them, and the docs show that file."""

import sys
from dataclasses import replace
from functools import partial

import pytest

from benchmarks import __main__ as benchmark
from benchmarks import attribution, cases, contest, language, publish, records, tables, tasks
from benchmarks.clipping import CLIPPED
from benchmarks.methods import BARE, STORED
from benchmarks.records import Machine, Row

HERE = Machine("A processor", "2", "2.16.0", "abc1234")
PAGE = "Before\n<!-- figures: {} -->\nold\n<!-- end of figures -->\nAfter\n"
TINY_LLAMAS = language.llamas(layers=1, width=64, vocabulary=50, length=8)


def row(time, memory=1.0, machine=HERE):
    own = lambda base, ratio: {"Plain step": base, "clipped_grad": base * ratio}
    return Row(machine, "4", own(0.5, time), own(2e6, memory), {"Opacus, ghost": "Error: a, b"})


def test_a_row_that_fails_or_lacks_a_library_does_not_end_the_run(tmp_path, monkeypatch, capsys):
    for name in ("opacus", "opacus.validators", "torchvision.models"):
        monkeypatch.setitem(sys.modules, name, None)
    rows = {"Broken": lambda: 1 / 0} | {k: tasks.TASKS[k] for k in ("ResNet-18", "Tiny MLP")}
    table = tables.of_suite("Stored", STORED, rows, ["batchrules", "Opacus"])
    monkeypatch.setitem(tables.TABLES, "stored", table)
    monkeypatch.setattr(benchmark.measure, "reuse_memory", lambda: None)
    data = tmp_path / "data.csv"

    def run(*labels):
        monkeypatch.setattr(sys, "argv", ["", "--only=stored", f"--data={data}", *labels])
        return benchmark.main()

    assert run() == 1
    output = capsys.readouterr().out
    assert "- Broken, Floor: ZeroDivisionError" in output
    assert "| needs torchvision" in output and "| absent |" in output
    kept = records.read(data)["stored"]["Tiny MLP"]
    assert kept.machine == records.this_machine("cpu") and kept.memory["batchrules"] > 2e6
    assert run("ResNet-18", "Tiny MLP") == 0


def test_a_rerun_replaces_its_own_rows_and_no_others(tmp_path):
    path, newer = tmp_path / "data.csv", replace(HERE, commit="def5678")
    for label, new in [
        ("MLP", row(2)),
        ("CNN", row(3)),
        ("MLP", row(4, machine=newer)),
        ("CNN", Row(newer, "", {}, {}, {"Plain step": "needs a download"})),
    ]:
        records.update(path, "clipped", label, new)
    assert records.read(path) == {"clipped": {"MLP": row(4, machine=newer), "CNN": row(3)}}


def test_the_pages_and_the_chart_come_from_the_data(tmp_path):
    (tmp_path / "docs").mkdir()
    readme, page = tmp_path / "README.md", tmp_path / "docs/speed.md"
    readme.write_text(PAGE.format("headline"))
    page.write_text(PAGE.format("clipped") + PAGE.format("stored"))
    rows = dict.fromkeys(tables.TABLES["clipped"].rows, row(1)) | {"MLP": row(4), "CNN": row(0.25)}
    publish.publish(tmp_path, {"clipped": rows})
    assert "1.00 times the time" in readme.read_text() and "0.25" in readme.read_text()
    text = page.read_text()
    assert "| MLP | 4 | 500.0, 2.0 | 4.00, 1.00 |  | fails |  |" in text
    assert "| Range |  |  | 0.25 to 4.00, 1.00 to 1.00 |" in text and f"on {HERE}." in text
    assert text.endswith(PAGE.format("stored")) and (tmp_path / "docs/speed.png").stat().st_size

    rows["MLP"] = row(4, machine=replace(HERE, processor="Another"))
    with pytest.raises(ValueError, match="on one machine"):
        publish.publish(tmp_path, {"clipped": rows})
    assert page.read_text() == text


def test_the_docs_show_the_committed_data():
    data = records.read(records.default_path("cpu"))
    assert list(publish.pages(records.PROJECT, data)) == [], "Run: make figures"


@pytest.mark.parametrize(
    "make",
    [
        *TINY_LLAMAS.values(),
        *(partial(language.checkpointed, by_layer, layers=2, size=2) for by_layer in (False, True)),
    ],
    ids=[*TINY_LLAMAS, "one bound", "a bound for each layer"],
)
def test_the_language_models_agree_with_the_loop(make):
    assert contest.of_task(CLIPPED, make, ["clipped_grad"], "cpu").errors == {}


def test_a_bare_vmap_through_checkpoints_agrees_with_the_loop():
    pytest.importorskip("peft")
    make = partial(language.checkpointed_lora, layers=2, size=2)
    assert contest.of_task(BARE, make, ["vmap(grad)"], "cpu").errors == {}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("suite", [STORED, CLIPPED], ids=["stored", "clipped"])
def test_opacus_runs_the_transformer(suite):
    pytest.importorskip("opacus")
    names = [name for name in suite.peers if name.startswith("Opacus")]
    found = contest.of_task(
        suite, lambda: replace(tasks.TASKS["Transformer"](), size=2), names, "cpu"
    )
    assert not found.errors and len(found.steps) > 1


def test_the_research_jobs_agree_with_their_other_way():
    """Each checks that as it is prepared. The CNN's recipes are too slow for a test."""
    for label, make in attribution.JOBS.items():
        if "CNN" not in label:
            assert len(make(size=4).steps) == 2


def test_the_case_that_must_loop_does():
    (prepare,) = [make for label, make in cases.LOSSES.items() if "must loop" in label]
    with pytest.warns(UserWarning, match="loop over samples"):
        prepare()
