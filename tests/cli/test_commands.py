import signal

import pytest

from nbdist.cli import main
from nbdist.doctor import machine


def test_lessons_are_copied_and_a_students_edits_are_kept(tmp_path, capsys):
    assert main(["lessons", str(tmp_path)]) == 0
    ops = tmp_path / "Ops.ipynb"
    assert "test_all_gather_basic" in ops.read_text(encoding="utf-8")
    ops.write_text("mine")
    lesson = sorted(tmp_path.glob("*.ipynb"))[0]
    lesson.unlink()
    assert main(["lessons", str(tmp_path)]) == 0
    assert ops.read_text() == "mine" and lesson.exists()
    assert "Kept your own Ops.ipynb" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("argv", "says"),
    [
        ("wroker", "Did you mean worker?"),
        ("worker", "--host"),
        ("worker --hots 127.0.0.1", "Did you mean --host?"),
        ("worker --host 127.0.0", "not a whole address"),
        ("worker --host 127.0.0.1 --code 12", "six digits"),
        ("worker --host 127.0.0.1 -n 0", "1 to 256 ranks"),
    ],
)
def test_a_mistyped_command_gets_one_line(argv, says, capsys):
    assert main(argv.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert says in line


def test_ctrl_c_ends_a_command_without_a_traceback(monkeypatch):
    # Not a real signal, which a test run that a shell put in the background would ignore.
    monkeypatch.setattr(machine, "run", lambda _: signal.default_int_handler(signal.SIGINT, None))
    assert main(["doctor"]) == 130
