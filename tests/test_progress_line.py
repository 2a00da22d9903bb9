import sys

from ray_equal_split._common.progress import ProgressLine


def test_a_log_gets_a_line_only_when_the_count_has_changed(capsys):
    progress = ProgressLine("Did {} of 5.", every_s=0)
    for count in (0, 2, 0, 0, 3):
        progress.add(count)
    progress.close()
    assert capsys.readouterr().err == "Did 2 of 5.\nDid 5 of 5.\n"


def test_a_terminal_gets_one_bar(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    progress = ProgressLine("Did {} of 5.", every_s=0)
    progress.total = 5
    progress.add(2)
    progress.add(3)
    progress.close()
    err = capsys.readouterr().err
    assert err.count("\n") == 1 and "Did 5 of 5." in err.split("\r")[-1] and "left" in err


def test_quick_work_shows_nothing(capsys):
    progress = ProgressLine("Did {}.", every_s=3600)
    progress.add(1)
    progress.close()
    assert capsys.readouterr().err == ""
