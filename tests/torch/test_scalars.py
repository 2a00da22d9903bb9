"""What `use_cache` and `max_length_*` cost, and that our transfers leave them on the host."""

import pyarrow as pa
import pytest
import ray
import torch
from torch.overrides import TorchFunctionMode

from ray_equal_split import streaming_split
from ray_equal_split.torch import PackedCollator, data_loader
from tests.torch.models import tiny

PACKS = pa.table({"input_ids": [[1, 2, 3, 4, 5], [6, 7]], "seq_lengths": [[3, 2], [2]]})
SCALARS = {"use_cache", "max_length_q", "max_length_k"}


class ScalarReads(TorchFunctionMode):
    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += function.__name__ in ("item", "__bool__", "__int__", "__index__")
        return function(*args, **kwargs or {})


def test_plain_scalars_are_never_read_from_a_tensor():
    model, reads, losses = tiny("llama"), {}, []
    for plain in (False, True):
        batch = PackedCollator(plain_scalars=plain)(PACKS)
        with ScalarReads() as mode:
            losses.append(model(**batch).loss)
        reads[plain] = mode.count
    assert reads[True] <= 1 < reads[False]
    assert losses[0] == losses[1]


def test_plain_scalars_compile_to_one_graph():
    model, batch = tiny("llama"), PackedCollator(plain_scalars=True)(PACKS)
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(**batch).loss, model(**batch).loss)


@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize("reader", ["data_loader", "iter_torch_batches"])
def test_all_but_the_scalars_reach_the_device(cluster, monkeypatch, reader, plain):
    """As in a Ray Train worker. The oldest Ray takes no `device` beside a `collate_fn`."""
    monkeypatch.setattr("ray.train.utils._in_ray_train_worker", lambda: True)
    monkeypatch.setattr("ray.train.torch.get_device", lambda: torch.device("meta"))
    (split,) = streaming_split(ray.data.from_arrow(PACKS), 1)
    collator = PackedCollator(plain_scalars=plain)
    if reader == "data_loader":
        (batch,) = data_loader(split, 2, collate_fn=collator, device="meta")
    else:
        (batch,) = split.iter_torch_batches(batch_size=2, collate_fn=collator)
    assert list(batch) == list(collator(PACKS))
    assert {name for name in batch if not getattr(batch[name], "is_meta", False)} == SCALARS
    assert torch.is_tensor(batch["max_length_q"]) != plain and batch["max_length_q"] == 3
