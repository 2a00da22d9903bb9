"""Holds `for_model` to each family's results without packing, and writes the manual's table.

The models are tiny. Each that can have a sliding window has one that the sequences outgrow.
"""

from importlib.metadata import version
from pathlib import Path

import pytest

from ray_equal_split import Packer
from ray_equal_split.torch import PackedCollator, check_isolation
from ray_equal_split.torch.collating import choice
from ray_equal_split.torch.collating.probes import probe_loss
from release_tests.one_by_one import differences, loss_error
from release_tests.report import Table, fill
from tests.torch.models import WINDOW, tiny
from tests.torch.sharing import check_like_alone, groups, in_order, table_of

PAGE = Path(__file__).parents[1] / "docs/feeding-a-model.md"
SEQUENCES = [[3 + (n + i * i) % 50 for i in range(n)] for n in (13, 9, 9, 6, 5, 2)]
CHOICES = {
    "Packs, also with shared prefixes": choice.DECODERS,
    "Packs, with `mrope`": choice.VISION,
    "Packs, with `causal=False` and the model's mask": choice.ENCODERS,
    "`unpack=True`": choice.UNPACKED,
}


@pytest.mark.quick
@pytest.mark.parametrize("family", [family for group in CHOICES.values() for family in group])
def test_a_family_has_the_results_of_its_sequences_alone(family):
    model = tiny(family, WINDOW)
    collator = PackedCollator.for_model(model)
    assert collator.unpack == (family in choice.UNPACKED)
    assert loss_error(model, collator) < 1e-4
    assert collator.loss_marks == probe_loss(model)
    check_isolation(model, collator)
    if family in choice.UNPACKED:  # Plain packs would be wrong, and the check says so.
        with pytest.raises(ValueError, match="unpack=True"):
            check_isolation(model, PackedCollator(causal=collator.causal))
    elif family not in choice.ENCODERS:
        assert max(differences(model, SEQUENCES, collator, 20)) < 1e-3
    if family in choice.DECODERS:
        packs = Packer(90, share_prefix=True)(table_of(groups()))
        check_like_alone(model, collator(packs), in_order(groups(), packs))


def test_the_manual_lists_them():
    rows = [[name, ", ".join(f"`{family}`" for family in group)] for name, group in CHOICES.items()]
    header = ["`for_model` chooses", f"`model_type`, in Transformers {version('transformers')}"]
    fill(PAGE, "families", Table("families", header, rows).markdown())
    assert all(f"`{family}`" in PAGE.read_text() for family in choice.DECODERS)
