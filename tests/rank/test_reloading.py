import importlib
import linecache
import os
import sys
import types

import pytest

from nbdist.rank.reloading import Reloader


class Notebook:
    def __init__(self, folder):
        self.folder = folder
        self.reloader = Reloader(folder)
        self.main = types.ModuleType("__main__")

    def write(self, name, text):
        """Every version gets one time stamp, as two edits in one second may."""
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        os.utime(path, (1e9, 1e9))
        importlib.invalidate_caches()

    def run(self, cell):
        self.told = self.reloader.refresh()
        name = f"<cell {len(linecache.cache)}>"
        linecache.cache[name] = (len(cell), None, cell.splitlines(True), name)
        exec(compile(cell, name, "exec"), vars(self.main))
        return vars(self.main).get("out")


@pytest.fixture
def notebook(tmp_path, monkeypatch):
    notebook = Notebook(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "__main__", notebook.main)
    monkeypatch.setattr(linecache, "cache", {})
    yield notebook
    notebook.reloader.close()
    for name in [name for name in sys.modules if name.startswith("mine")]:
        del sys.modules[name]


MODULE = """
N = {0}
def f(): return {0}
class A:
    def get(self): return {0}
"""


def test_each_edit_reaches_names_instances_and_references(notebook):
    notebook.write("mine.py", MODULE.format(1))
    notebook.run("import mine; from mine import f, A, N as n; a = A(); kept = [f]")
    for version in (2, 3, 4):
        notebook.write("mine.py", MODULE.format(version))
        assert notebook.run("out = {mine.N, n, f(), kept[0](), a.get(), A().get()}") == {version}
        assert notebook.run("out = isinstance(a, mine.A)") and notebook.told == []


def test_a_variable_of_the_users_own_is_never_rebound(notebook):
    notebook.write("mine.py", "N = 1\nM = 1")
    notebook.run("from mine import M; N = 1; M = 50")
    notebook.write("mine.py", "N = 2\nM = 2")
    assert notebook.run("out = N, M") == (1, 50)


def test_an_edit_passes_through_a_package_that_exports_it(notebook):
    notebook.write("mine/__init__.py", "from .core import *")
    notebook.write("mine/core.py", "N = 1")
    notebook.run("import mine; from mine import N")
    notebook.write("mine/core.py", "N = 2")
    assert notebook.run("out = N, mine.N") == (2, 2)
    notebook.write("mine/__init__.py", "from .core import M")
    notebook.write("mine/core.py", "M = 3")
    assert notebook.run("out = mine.M, mine.core.M") == (3, 3) and notebook.told == []


def test_an_edit_in_the_importing_cell_counts_and_no_edit_reruns_nothing(notebook):
    notebook.write("mine.py", "state = []")
    notebook.run("import mine; mine.state.append(1)")
    notebook.write("mine.py", "state = []")
    assert notebook.run("out = mine.state") == [1]
    notebook.write("mine2.py", "N = 1")
    notebook.run("import mine2, pathlib; pathlib.Path(mine2.__file__).write_text('N = 2')")
    assert notebook.run("out = mine2.N") == 2


@pytest.mark.parametrize("broken", ["def f(:", "N = 9\nimport no_such_module", "raise SystemExit"])
def test_a_broken_edit_is_told_once_and_the_old_code_stays(notebook, broken):
    notebook.write("mine.py", MODULE.format(1))
    notebook.run("import mine; from mine import f")
    notebook.write("mine.py", broken)
    assert notebook.run("out = f(), mine.N") == (1, 1)
    (line,) = notebook.told
    assert line.startswith("mine.py was edited but no longer imports") and "line " in line
    assert notebook.reloader.refresh() == []
    notebook.write("mine.py", MODULE.format(2))
    assert notebook.run("out = f(), mine.N") == (2, 2)


def test_an_edit_takes_effect_once_what_it_imports_has_arrived(notebook):
    notebook.write("mine.py", "N = 1")
    notebook.run("import mine")
    notebook.write("mine.py", "from mine2 import N")
    assert notebook.run("out = mine.N") == 1 and "mine2" in notebook.told[0]
    notebook.write("mine2.py", "N = 2")
    assert notebook.run("out = mine.N") == 2 and notebook.told == []


def test_installed_packages_and_deleted_files_are_left_alone(notebook, monkeypatch):
    notebook.write(".venv/lib/site-packages/mine.py", "N = 1")
    notebook.write("mine2.py", "N = 1")
    monkeypatch.syspath_prepend(notebook.folder / ".venv/lib/site-packages")
    notebook.run("import mine, mine2")
    notebook.write(".venv/lib/site-packages/mine.py", "N = 22")
    (notebook.folder / "mine2.py").unlink()
    assert notebook.run("out = mine.N, mine2.N") == (1, 1) and notebook.told == []
