"""The manual's links lead somewhere, and its examples run."""

import re
import shlex
import shutil
import subprocess
import sys
from ast import literal_eval
from pathlib import Path

import pytest

from tests.fleet.notebook import Notebook
from tests.fleet.waiting import eventually
from tests.lab import Network

ROOT = Path(__file__).parents[1]
FOLDERS = "docs", "worker", "benchmarks"
PAGES = [ROOT / "README.md", *(page for name in FOLDERS for page in ROOT.glob(f"{name}/*.md"))]


def blocks(page, language):
    found = re.findall(r"^( *)```(\w*)\n(.*?)^ *```", (ROOT / page).read_text("utf-8"), re.M | re.S)
    return [re.sub(f"(?m)^{indent}", "", text) for indent, kind, text in found if kind == language]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


@pytest.mark.slow
def test_the_readme_takes_a_laptop_and_two_pcs_to_a_result():
    cells = blocks("README.md", "python")
    init, total, mistake, train, _, _, sweep, keep, overnight, attach = cells
    (line,) = (text for text in blocks("README.md", "sh") if "nbdist.worker" in text)
    no_address = line.partition("--host")[0]
    with Network(mdns=True) as network:
        laptop, *pcs = map(network.host, ("macbook", "WINBOX-1", "WINBOX-2"))
        with Notebook(laptop.work, laptop, load=False) as notebook:
            waiting = notebook.start(init)
            line = line.strip().replace("192.168.1.20", laptop.address)
            waiting.wait_for(re.escape(line))
            for pc, typed in zip(pcs, (line, no_address), strict=True):
                worker = pc.python(*shlex.split(typed)[1:])
                worker.wait_for("Type the code")
                worker.type(waiting.wait_for(r"\b\d{3} ?\d{3}\b")[0] + "\n")
                worker.wait_for("Joined")
            assert waiting.finish().ok
            assert "tensor([3.])" in notebook.run(total)
            said = re.sub(r"cell \d+", "cell 7", notebook.fail(mistake))
            assert all(line in said for line in blocks("README.md", "")[0].splitlines())

            assert "times the speed of rank" in notebook.run(train)
            notebook.run(re.search(r"`(weights = .*?)`", PAGES[0].read_text("utf-8"))[1])
            notebook.run("import torch; torch.nn.Linear(8, 1).load_state_dict(weights)")
            notebook.run(sweep)
            losses = literal_eval(notebook.run("_"))
            assert losses == pytest.approx(
                [8 * (1 - 2 * r) ** 38 for r in (0.001, 0.01, 0.1)], 1e-3
            )

            def steps():
                return min(literal_eval(notebook.run("%dist_pull loader.step")))

            before = steps()
            notebook.run(keep)
            notebook.run(overnight)
            eventually(lambda: steps() > before)
            notebook.restart()
            notebook.run(attach)
            attached = min(literal_eval(notebook.run("_")))
            eventually(lambda: steps() > attached)
            assert "was interrupted" in notebook.run("%dist_interrupt")
            assert "The fleet is shut down" in notebook.run("%dist_shutdown")


@pytest.mark.slow
def test_the_readme_tunes_a_model_and_splits_it(tmp_path):
    trainer, split = (cell for cell in blocks("README.md", "python") if "tokenizer" in cell)
    smaller = trainer.replace('"float32"', '"float32", num_hidden_layers=1').replace("196", "132")
    with Notebook(tmp_path) as notebook:
        notebook.run("%dist_init -n 2")
        assert "TrainOutput(global_step=3" in notebook.run(smaller)
        shown = notebook.run(split)
        assert "blocks 0 to " in shown and "Paris" in shown
    shutil.rmtree(tmp_path)  # a checkpoint of 400 MB


@pytest.mark.slow
def test_the_script_of_the_python_page_runs():
    subprocess.run([sys.executable, "-c", *blocks("docs/python.md", "python")], check=True)


@pytest.mark.slow
def test_the_magics_work_in_a_terminal(tmp_path):
    (init,) = blocks("docs/nbdistributed.md", "python")
    cells = [init, "print('from', __rank__)", "%dist_status"]
    script = "".join(f"get_ipython().run_cell({cell!r}).raise_error()\n" for cell in cells)
    (tmp_path / "cells.py").write_text(script)
    argv = [sys.executable, "-m", "IPython", "--ipython-dir", tmp_path, "cells.py"]
    said = subprocess.run(argv, cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    assert said.count("from 0") == said.count("from 1") == 1 and "engine gloo" in said


def test_the_architecture_names_files_that_exist():
    text, package = (ROOT / "docs/architecture.md").read_text("utf-8"), ROOT / "nbdist"
    files = re.findall(r"`([\w/]+/\w+\.py)`", text)
    roots = ROOT, package, package / "group", package / "train"
    assert files and not [file for file in files if not any((r / file).exists() for r in roots)]
