"""%dist_wait shows the background cells, and does them no harm."""

import pytest

from tests.fleet.notebook import Notebook

pytestmark = pytest.mark.slow

UNTIL = "import os, time\nprint('first')\nwhile not os.path.exists('{}'): time.sleep(0.01)\n"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("waiting")


@pytest.fixture(scope="module")
def notebook(folder):
    with Notebook(folder) as notebook:
        notebook.run("%dist_init -n 2 --device cpu")
        yield notebook


def test_it_waits_for_all_and_reports_each_failure_once(notebook, folder):
    notebook.run("%%distributed --background\n1 / 0")
    notebook.run("%%distributed --background\nmistyped")
    notebook.run("%%distributed --background\n" + UNTIL.format("a") + "print('last'); fixed = 1")
    waiting = notebook.start("%dist_wait")
    waiting.wait_for("first")
    (folder / "a").touch()
    assert not waiting.finish().ok and "last" in waiting.text
    failures = waiting.reply["evalue"].splitlines()
    assert ["ZeroDivisionError" in failures[0], "NameError" in failures[1]] == [True, True]
    assert len(failures) == 2 and all(line.startswith("Cell ") for line in failures)
    assert notebook.run("%dist_wait").strip() == "No background cell is running."


def test_the_stop_button_ends_only_the_wait(notebook, folder):
    notebook.run("%%distributed --background\n" + UNTIL.format("b") + "print('whole')")
    waiting = notebook.start("%dist_wait")
    waiting.wait_for("first")
    notebook.manager.interrupt_kernel()
    waiting.finish()
    (folder / "b").touch()
    assert not waiting.ok and "%dist_interrupt" in waiting.text
    assert "first\n" in (text := notebook.run("%dist_wait")) and "whole" in text
    waiting.wait_for("whole")


def test_a_cell_that_is_mended_and_run_again_replaces_its_failure(notebook):
    failed = notebook.start("%%distributed --background\n1 / 0", cell_id="run")
    failed.wait_for("ZeroDivisionError")
    notebook.run("%sync")
    notebook.run("%%distributed --background\nprint('mended')", cell_id="run")
    text = notebook.run("%dist_wait", cell_id="wait")
    assert "mended" in text and "ZeroDivisionError" not in text


def test_the_same_wait_shows_its_results_again_since_the_editor_has_cleared_them(notebook):
    notebook.run("%%distributed --background\nprint('only copy')")
    for _ in range(3):
        assert "only copy" in notebook.run("%dist_wait", cell_id="again")
    assert "only copy" not in notebook.run("%dist_wait", cell_id="another")


def test_the_set_up_does_not_trust_vs_codes_ids_and_says_what_an_edit_outdates(notebook):
    cell_id, setup = "vscode-notebook-cell:/a.ipynb#W1sZmlsZQ%3D%3D", "%%distributed --setup\n"
    notebook.run(setup + "rate = 1", cell_id=cell_id)
    # After a reload, another cell has that id.
    assert "replaces" not in notebook.run(setup + "double = 2 * rate", cell_id=cell_id)
    later = int(notebook.run("len(In)")) - 2
    assert f"cell {later} is out of date" in notebook.run(setup + "rate = 5", cell_id=cell_id)
    notebook.run("%dist_reset --ranks 1")
    assert f"cell {later} is out of date" in notebook.run("%%distributed\npass")
    assert "out of date" not in notebook.run(setup + "double = 2 * rate")
    assert notebook.run("%dist_pull double") == "[10, 10]"

    notebook.run("size = 1\n%dist_push size --setup")
    notebook.run(setup + "area = size * size")
    assert "is out of date" in notebook.run("size = 2\n%dist_push size --setup")


def test_after_a_reload_the_awaited_cell_comes_first_and_the_others_are_labelled(notebook, folder):
    notebook.run(
        "%%distributed\nimport time; print('old', flush=True); time.sleep(1.5)", cell_id="a"
    )
    notebook.run("%dist_status", cell_id="b")
    notebook.run("%%distributed --background\n" + UNTIL.format("c"), cell_id="c")
    notebook.client.session.session = "a page that was loaded later"
    waiting = notebook.start("%dist_wait", cell_id="d")
    waiting.wait_for(r"(?s)^Cell \d+:.*first.*Cell \d+, from before this page was loaded:.*old")
    (folder / "c").touch()
    assert waiting.finish().ok and "As of" not in waiting.text
