import re

import pytest


@pytest.mark.parametrize("name", ["chat", "dpo", "vision"])
def test_each_step_has_the_loss_of_its_examples_run_one_by_one(run_example, name):
    output = run_example(f"finetune_{name}.py")
    steps = re.findall(r"loss ([\d.]+), and one by one ([\d.]+)", output)
    packed, alone = ([float(loss) for loss in losses] for losses in zip(*steps, strict=True))
    assert len(packed) >= 3 and packed[-1] < packed[0]
    assert packed == pytest.approx(alone, abs=1e-4)
    assert name != "dpo" or "means over 71 items" in output


def test_grpo_raises_the_reward(run_example):
    rewards = list(map(float, re.findall(r"reward ([\d.]+)", run_example("finetune_grpo.py"))))
    assert rewards[0] < 0.65 and rewards[-1] > 0.8
