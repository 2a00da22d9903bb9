import re

import audit
import pytest
import ray


def assert_all_was_trained_on_once(output):
    for epoch in range(2):
        assert f"epoch {epoch}: 2 ranks trained on 100 sequences, each once" in output
    assert re.search(r"steps: ([1-9]\d*) scheduled, \1 taken", output)


@pytest.mark.parametrize("stack", ["lightning", "accelerate"])
def test_every_row_is_trained_on_once_per_epoch(run_example, stack):
    assert_all_was_trained_on_once(run_example(f"train_{stack}.py"))


def test_the_trainer_resumes_mid_epoch(run_example, tmp_path):
    output = run_example("train_huggingface.py", "--storage", tmp_path)
    assert_all_was_trained_on_once(output)
    assert "restarted in epoch 0, after 8 of" in output


@pytest.mark.parametrize(
    ("ranks", "message"),
    [
        ([[[b"a"]], [[b"a"]]], "1 missed, 1 repeated"),
        ([[[b"a"], [b"b"]], [[]]], r"took \[2, 1\] batches"),
    ],
)
def test_the_audit_can_fail(cluster, ranks, message):
    log = audit.TrainingLog.remote()
    for rank, batches in enumerate(ranks):
        ray.get([log.add.remote(rank, batch) for batch in batches])
    with pytest.raises(SystemExit, match=message):
        audit.check(log, [b"a", b"b"], epochs=1, batches=1)
