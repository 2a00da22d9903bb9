import re

import pytest


def test_a_killed_job_comes_back_on_fewer_workers_with_other_weights(run_example):
    output = run_example("pretrain_mixture.py")
    assert "a worker of 3 died" in output and "none repeated" in output
    found = re.findall(r"([\d,]+) tokens: code (\d+)%, prose (\d+)%, sums (\d+)%", output)
    before, after = ([int(number.replace(",", "")) for number in line] for line in found)
    assert before[0] + after[0] == pytest.approx(120_000, abs=500)
    positions = 60 * 3 * 4 * 128  # The saved steps, of 3 workers with 4 packs each.
    assert 0.95 * positions < before[0] <= positions
    assert before[1:] == pytest.approx([60, 30, 10], abs=1)
    assert after[3] > 40  # The chunk under way finishes with the old weights.
