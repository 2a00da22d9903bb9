"""The counts of tasks add up, also when Ray runs one again long after."""

from ray_equal_split._common import totals


def test_a_task_counts_once_however_late_it_runs_again(monkeypatch):
    monkeypatch.setattr(totals, "_MOST_TASKS", 4)
    counter = totals.TaskTotals()
    for task in [*range(1, 30), 0, 2, 29, 17]:
        counter.merge(task, {"rows": 1})
        counter.merge(task, {"rows": 3})
    assert counter.totals == {"rows": 90} and len(counter._tasks) == 4
