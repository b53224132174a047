"""The magics, in a real kernel."""

import json
import re

import psutil
import pytest

from tests.fleet.notebook import Notebook
from tests.fleet.waiting import eventually, is_gone

SUM = "%%distributed\nt = torch.tensor([rank + 1.]); dist.all_reduce(t); t.item()"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("my nötebooks")


@pytest.fixture(scope="module")
def notebook(folder):
    with Notebook(folder) as notebook:
        for early in ("%%distributed\npass", "%dist_status", "%dist_pull 1", "%sync"):
            (line,) = notebook.fail(early).splitlines()
            assert line.startswith("UsageError: There is no fleet yet. Run  %dist_init")
        assert "Ready: 2 ranks" in notebook.run("%dist_init --num_processes 2  # two is plenty")
        yield notebook


def test_a_cell_shows_each_ranks_output_and_value_in_plain_text(notebook):
    text = notebook.run("%%distributed\nprint('hello from', rank)\nrank * 10 + 5")
    assert re.search(r"rank 0.*hello from 0\n5\n.*rank 1.*hello from 1\n15", text, re.DOTALL)


def test_what_every_rank_says_is_shown_once(notebook):
    text = notebook.run(SUM)
    assert text.count("3.0\n") + text.endswith("3.0") == 1 and "ranks 0, 1" in text


def test_a_failure_on_one_rank_fails_the_cell_with_its_traceback(notebook):
    text = notebook.fail("%%distributed\nif rank == 1: raise KeyError('mine')\ndist.barrier()")
    assert text.index("----> 1 if rank == 1") < text.index("Rank 0 stopped")
    assert "nbdist/" not in text
    assert "3.0" in notebook.run(SUM)


def test_messages_call_a_cell_by_its_number_in_the_notebook(notebook):
    execution = notebook.start("%%rank 0\ndist.barrier()").finish()
    assert f"(cell {execution.reply['execution_count']}, line 1)" in execution.text


def test_braces_and_dollars_reach_the_rank_and_local_names_are_untouched(notebook):
    notebook.run("name = 'local'")
    assert "{name} $name remote" in notebook.run(
        "%%rank 0\r\nname = 'remote'\r\nprint('{name} $name', f'{name}')\r\n"
    )
    assert notebook.run("%dist_pull --rank 0 f'{name}', '$name'") == "('remote', '$name')"
    assert notebook.run("name") == "'local'"


@pytest.mark.parametrize(
    "head",
    [
        "%%rank [0, 1]",
        "%%rank 0-1",
        "%%rank 0 1 # both",
        "%%rank[0,1]",
        "# why\n%%distributed --ranks 0, 1",
    ],
)
def test_ranks_are_read_as_people_write_them(notebook, head):
    assert "ranks 0, 1" in notebook.run(f"{head}\npass")


@pytest.mark.parametrize(
    ("cell", "says"),
    [
        ("%%rank 5\npass", "no rank 5"),
        ("%%rank 1-0\npass", "reversed"),
        ("%%rank\npass", "SPEC"),
        ("%dist_init -n 0", "no rank at all"),
        ("%dist_init -n two", "invalid int value: 'two'"),
        ("%dist_init --wrokers 1", "Did you mean --workers?"),
        ("%dist_init --backend glo", "Did you mean gloo?"),
        ("%dist_init --workers 1 --code 123", "six digits"),
        ("%%distributed --backgroud\npass", "Did you mean --background?"),
        ("%dist_pull --pikle x", "Did you mean --pickle?"),
        ("%dist_push no_such_name", "no variable no_such_name"),
    ],
)
def test_a_mistyped_line_gets_one_line_and_costs_nothing(notebook, cell, says):
    (line,) = notebook.fail(cell).splitlines()
    assert says in line
    assert "3.0" in notebook.run(SUM)


@pytest.mark.parametrize(
    ("cell", "meant"),
    [
        ("%dist-init", "%dist_init"),
        ("%dist_int -n 2", "%dist_init"),
        ("%%distribute\npass", "%%distributed"),
        ("%%Distributed\npass", "%%distributed"),
        ("%%rank1\npass", "%%rank"),
    ],
)
def test_a_mistyped_magic_suggests_the_one_that_was_meant(notebook, cell, meant):
    assert f"Did you mean {meant}?" in notebook.fail(cell)


@pytest.mark.parametrize("cell", ["%timeitt 1", "%tensorboard", "%dist_push nope"])
def test_nothing_is_suggested_that_is_ipythons_own(notebook, cell):
    assert "Did you mean" not in notebook.fail(cell)


def test_one_of_our_magics_on_a_rank_is_sent_back_to_the_notebook(notebook):
    text = notebook.fail("%%distributed\n%dist_status")
    assert text.count("%dist_status works only in the notebook") == 1
    assert "only in the notebook" not in notebook.fail("%%distributed\n%no_such_magic")


def test_a_forgotten_cell_magic_does_not_suggest_pulling_a_module(notebook):
    text = notebook.fail("dist.barrier()")
    assert "Begin the cell with %%distributed." in text and "%dist_pull" not in text


def test_push_and_pull_move_values_without_assigning_names(notebook):
    notebook.run(
        "a, rows = 1, list(range(5))\n%dist_push a\n%dist_push --ranks [0, 1] rows --split"
    )
    assert notebook.run("got = %dist_pull a, rows  # both\ngot") == "[(1, [0, 1, 2]), (1, [3, 4])]"
    assert notebook.run("%dist_pull rows --rank 1") == "[3, 4]"
    assert notebook.run("rows") == "[0, 1, 2, 3, 4]"


def test_files_go_by_quoted_names(notebook, folder):
    (folder / "my data.txt").write_text("x")
    notebook.run('%dist_put "my data.txt" --to sent')
    notebook.run("%dist_get 'sent/my data.txt' --rank 1 --to back")
    assert (folder / "back" / "my data.txt").read_text() == "x"


def test_a_name_on_the_wrong_side_suggests_the_way_across(notebook):
    notebook.run("only_here = 1")
    assert "%dist_push only_here" in notebook.fail("%%distributed\nonly_here")
    notebook.run("%%rank 1\nonly_there = 1")
    notebook.run(notebook.fail("only_there").partition("fetch it with  ")[2].splitlines()[0])
    assert notebook.run("only_there") == "1"
    assert "%dist_p" not in notebook.fail("nowhere") + notebook.fail("%%distributed\nnowhere")


def test_the_stop_button_interrupts_the_ranks_and_fails_the_cell(notebook):
    execution = notebook.start("%%distributed\nimport time; print('in', rank); time.sleep(3600)")
    execution.wait_for("(?s)in 0.*in 1")
    notebook.manager.interrupt_kernel()
    assert execution.finish().reply["ename"] == "KeyboardInterrupt"
    assert "nbdist/" not in execution.text
    assert "3.0" in notebook.run(SUM)


def test_a_background_cell_frees_the_notebook_and_keeps_its_own_output(notebook, folder):
    background = notebook.start(
        "%%distributed --background\nimport os, time\n"
        "while not os.path.exists('go'): time.sleep(0.01)\nprint('finally')"
    ).finish()
    assert "finally" in notebook.run("open('go', 'w').close()\n%dist_wait")
    assert "finally" in background.text


def test_dist_wait_fails_for_a_failed_background_cell_once(notebook):
    notebook.run("%%rank 1 --background\n1 / 0")
    assert "ZeroDivisionError" in notebook.fail("%dist_wait")
    notebook.run("%dist_wait")


def test_dist_interrupt_ends_a_background_cell(notebook):
    background = notebook.start(
        "%%distributed --background\nimport time; time.sleep(3600)"
    ).finish()
    notebook.run("%dist_interrupt")
    background.wait_for("interrupted")
    assert "3.0" in notebook.run(SUM)


def test_a_prompt_is_labelled_with_its_rank(notebook):
    execution = notebook.start("%%rank 1\ninput('Name? ').upper()", allow_stdin=True)
    assert notebook.prompt()["prompt"] == "[rank 1] Name? "
    notebook.client.input("ada")
    assert "'ADA'" in execution.finish().text
    assert "EOFError" in notebook.fail("%%rank 1\ninput()", allow_stdin=False)


def test_a_prompt_that_follows_an_interrupt_is_shown(notebook):
    execution = notebook.start(
        "%%rank 0\nimport time\ntry: print('in', 0); time.sleep(3600)\n"
        "except KeyboardInterrupt: saved = input('Save? ')"
    )
    execution.wait_for("in 0")
    notebook.manager.interrupt_kernel()
    assert notebook.prompt()["prompt"] == "[rank 0] Save? "
    notebook.client.input("yes")
    assert not execution.finish().ok and notebook.run("%dist_pull --rank 0 saved") == "'yes'"


def test_debug_after_a_failed_cell_opens_on_the_rank_that_failed(notebook):
    notebook.fail("%%distributed\ndef f(x): return 1 / x\nf(1 - rank)")
    execution = notebook.start("%debug", allow_stdin=True)
    for command in ("p ('x is', x)", "q"):
        assert notebook.prompt()["prompt"].startswith("[rank 1] ipdb>")
        notebook.client.input(command)
    assert "('x is', 0)" in execution.finish().text


@pytest.mark.slow
def test_tab_and_shift_tab_know_the_ranks_names(notebook):
    notebook.run("%%rank 1\ndef remote_function(depth): 'Lives on rank one.'")
    code = "%%rank 1\nx = remote_fu"
    reply = eventually(
        lambda: (r := notebook.reply_to(notebook.client.complete(code)))["matches"] and r
    )
    assert reply["matches"] == ["remote_function"] and code[reply["cursor_start"] :] == "remote_fu"
    reply = notebook.reply_to(notebook.client.inspect(code + "nction"))
    assert "Lives on rank one." in reply["data"]["text/plain"]
    assert notebook.reply_to(notebook.client.complete("remote_fu"))["matches"] == []


def test_a_ranks_widget_talks_to_the_front_end_both_ways(notebook):
    notebook.run("%%rank 1\nimport ipywidgets; slider = ipywidgets.IntSlider(value=31); slider")
    (model,) = [
        content["comm_id"]
        for kind, content in notebook.comms
        if kind == "comm_open" and content["data"]["state"].get("value") == 31
    ]
    update = {"method": "update", "state": {"value": 55}, "buffer_paths": []}
    message = notebook.client.session.msg("comm_msg", {"comm_id": model, "data": update})
    notebook.client.shell_channel.send(message)
    eventually(lambda: notebook.run("%dist_pull --rank 1 slider.value") == "55")


def test_a_ranks_output_widget_gets_what_is_printed_inside_it(notebook):
    text = notebook.run(
        "%%rank 0\nimport ipywidgets; box = ipywidgets.Output()\n"
        "with box: print('old'); box.clear_output(); print('in' + 'side')\nprint('out' + 'side')"
    )
    states = [content["data"].get("state", {}) for _, content in notebook.comms]
    assert [state["outputs"] for state in states if state.get("outputs")][-1] == [
        {"output_type": "stream", "name": "stdout", "text": "inside\n"}
    ]
    assert "outside" in text and "inside" not in text


@pytest.mark.slow
def test_dist_doctor_checks_the_fleet(notebook):
    assert "torch" in notebook.run("%dist_doctor")


def test_dist_mode_sends_plain_cells_to_the_ranks(notebook):
    notebook.run("side = 'notebook'\n%dist_mode -e")
    try:
        notebook.run("side = f'rank {__rank__} of {__world_size__}'")
        assert notebook.run("%dist_pull side") == "['rank 0 of 2', 'rank 1 of 2']"
        assert notebook.run("%%local\nside") == "'notebook'"
        assert "notebook" in notebook.run("%%local\n%time side")
        assert "rank 1 of 2" in notebook.run("%%time\nside")
        assert "rank 0 of 2" not in notebook.run("%%rank [1]\nside")
        notebook.run("asked = side", silent=True)
    finally:
        notebook.run("%dist_mode -d")
    assert notebook.run("asked") == "'notebook'"


def test_the_names_of_nbdistributed_work(notebook, folder):
    notebook.run("%timeline_clear")
    notebook.run(SUM)
    assert "engine gloo" in notebook.run("%dist_debug") and "rank 1" in notebook.run(
        "%dist_sync_ide"
    )
    assert "1 cell" in notebook.run("%timeline_debug")
    notebook.run("%timeline_save t.json")
    events = json.loads((folder / "t.json").read_text())["traceEvents"]
    assert any("all_reduce" in event["name"] for event in events)


def test_saving_the_timeline_replaces_only_a_timeline(notebook, folder):
    (folder / "notes.ipynb").write_text(notes := '{"cells": [], "metadata": {}}')
    assert "is not a saved timeline" in notebook.fail("%dist_timeline --save notes.ipynb")
    assert (folder / "notes.ipynb").read_text() == notes
    for _ in range(2):
        assert "Saved" in notebook.run("%dist_timeline --save again.json")


@pytest.mark.skipif(psutil.MACOS, reason="psutil cannot list a process's libraries there")
def test_the_notebook_and_its_agent_never_load_torch(notebook):
    kernel = psutil.Process(notebook.manager.provisioner.pid)
    (agent,) = kernel.children()
    rank = psutil.Process(int(notebook.run("%dist_pull --rank 0 __import__('os').getpid()")))
    loaded = [
        any("torch_cpu" in area.path for area in p.memory_maps()) for p in (kernel, agent, rank)
    ]
    assert loaded == [False, False, True]


@pytest.mark.slow
def test_init_again_keeps_the_ranks_and_reset_empties_them(notebook):
    notebook.run("%%distributed\nkept = 1")
    assert "Kept ranks 0, 1" in notebook.run("%dist_init -n 2")
    assert notebook.run("%dist_pull kept") == "[1, 1]"
    notebook.run("%env SET_LATER=yes\n%dist_reset")
    assert notebook.run("%dist_pull --rank 0 __import__('os').environ['SET_LATER']") == "'yes'"
    assert "NameError" in notebook.fail("%dist_pull kept")
    assert "3.0" in notebook.run(SUM)


@pytest.mark.slow
@pytest.mark.parametrize("end", ["%dist_shutdown", "%reload_ext nbdist", "kill"])
def test_nothing_outlives_the_fleet_or_the_kernel(tmp_path, end):
    with Notebook(tmp_path) as notebook:
        notebook.run("%dist_init -n 1")
        notebook.run(
            "%%distributed\nimport subprocess\n"
            "subprocess.Popen(['sleep', '3600'], start_new_session=True)"
        )
        kernel = psutil.Process(notebook.manager.provisioner.pid)
        tree = kernel.children(recursive=True)
        assert len(tree) >= 4  # the agent, its reaper, the rank and its child
        kernel.kill() if end == "kill" else notebook.run(end)
        eventually(lambda: all(is_gone(process.pid) for process in tree))
        if end == "%dist_shutdown":  # but for its timeline
            notebook.run("%dist_timeline --save t.json")
            assert "subprocess.Popen" in (tmp_path / "t.json").read_text()
