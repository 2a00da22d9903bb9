import json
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


def test_weights_follow_the_validation_losses(run_example):
    printed = re.findall(r"(?:each source|these phases): (\{.*\})", run_example("reweight.py"))
    tokens, phases = map(json.loads, printed)
    assert list(phases) == ["15", "30"]
    mixtures = [dict.fromkeys(tokens, 1), *(phase["weights"] for phase in phases.values())]
    for source, count in tokens.items():
        share = sum(weights[source] / sum(weights.values()) for weights in mixtures) / 3
        assert count / sum(tokens.values()) == pytest.approx(share, abs=0.04)
    assert max(tokens.values()) > 1.3 * min(tokens.values())
