"""The example that trains on images."""

import re


def test_it_takes_every_image_and_learns(run_example):
    found = re.search(r"(\d+) steps, from a loss of (\S+) to (\S+)", run_example("train_images.py"))
    assert int(found[1]) == 2 * 7 and float(found[3]) < float(found[2]) / 4
