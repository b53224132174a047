"""The stop button may be pressed while a panel is being drawn, and the panel still ends right."""

import pytest

from tests.fleet.notebook import Notebook

pytestmark = pytest.mark.slow

PRESS = """
import signal

def press_stop_before(words):
    '''Send this kernel a SIGINT just before it publishes the next output that holds `words`.'''
    def hook(message):
        if words in message["content"]["data"].get("text/plain", ""):
            get_ipython().display_pub.unregister_hook(hook)
            signal.raise_signal(signal.SIGINT)
        return message

    get_ipython().display_pub.register_hook(hook)
"""

UNTIL_GO = "import os, time\nwhile not os.path.exists('go'): time.sleep(0.01)\nprint('whole')"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("stop")


@pytest.fixture(scope="module")
def kernel(folder):
    with Notebook(folder) as notebook:
        notebook.run("%dist_init -n 2 --device cpu")
        notebook.run(PRESS)
        yield notebook


@pytest.fixture
def notebook(kernel, folder):
    yield kernel
    (folder / "go").touch()
    kernel.start("%dist_wait").finish()
    (folder / "go").unlink()


def stopped(notebook, code, before):
    notebook.run(f"press_stop_before({before!r})")
    execution = notebook.start(code, cell_id=code).finish()
    assert execution.reply["ename"] == "KeyboardInterrupt"
    return execution


def test_a_cell_whose_first_drawing_is_stopped_shows_how_it_ended(notebook):
    cell = stopped(notebook, "%%distributed\nprint('in', rank)\n" + UNTIL_GO, before="running")
    assert "interrupted" in cell.text and "running" not in cell.text


def test_a_cell_whose_last_drawing_is_stopped_keeps_its_result(notebook):
    cell = stopped(notebook, "%%distributed\nimport time; time.sleep(0.1); 6 * 7", before="done")
    assert "42" in cell.text and "running" not in cell.text


def test_a_wait_whose_first_drawing_is_stopped_says_so_and_shows_the_end(notebook, folder):
    notebook.run("%%distributed --background\n" + UNTIL_GO)
    waiting = stopped(notebook, "%dist_wait", before="[rank")
    assert "Stopped waiting" in waiting.text
    (folder / "go").touch()
    waiting.wait_for("whole")


def test_a_background_cell_that_is_stopped_as_it_is_submitted_does_not_run_unseen(notebook):
    notebook.run("""
from unittest.mock import patch
from nbdist.client.cells.starter import CellStarter

def start_and_press_stop(*arguments, start=CellStarter.start):
    patcher.stop(), start(*arguments), signal.raise_signal(signal.SIGINT)

(patcher := patch.object(CellStarter, "start", start_and_press_stop)).start()
""")
    assert "KeyboardInterrupt" in notebook.fail("%%distributed --background\n" + UNTIL_GO)
    assert "42" in notebook.run("%%distributed\n6 * 7")


def test_a_background_cell_whose_first_drawing_is_stopped_can_be_interrupted(notebook):
    cell = stopped(notebook, "%%distributed --background\n" + UNTIL_GO, before="[rank")
    assert "was interrupted" in notebook.run("%dist_interrupt")
    cell.wait_for("interrupted|cancelled")
