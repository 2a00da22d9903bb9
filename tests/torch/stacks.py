"""What test_stacks.py runs under `torchrun`: the same training on every stack.

Each function trains the model that it is given for two epochs, with plain SGD. The rows have very
different numbers of labels, a step does not divide among the ranks, and an epoch ends short.
"""

import contextlib
import os
import sys
import warnings
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pyarrow as pa
import ray
import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel

from ray_equal_split import SplitError, pack, streaming_split
from ray_equal_split.torch import (
    PackedCollator,
    Steps,
    data_loader,
    distributed_split,
    host_group,
    ranks,
    validation_loss,
)
from tests.torch.models import tiny

EXAMPLES = Path(__file__).parents[2] / "examples"
GLOBAL_BATCH, EPOCHS, RATE = 7, 2, 0.1
SEQUENCES = [[3 + (n + i * i) % 50 for i in range(2 + n * n % 23)] for n in range(16)]
TABLE = pa.table({"input_ids": SEQUENCES, "labels": SEQUENCES})


def split_of(ds=None, **options):
    ds = ds or pack(ray.data.from_arrow(TABLE), 32, max_sequences=1, shuffle=False)
    if dist.is_initialized():
        return distributed_split(ds, global_batch=GLOBAL_BATCH, **options)
    return streaming_split(ds, 1, global_batch=GLOBAL_BATCH)[0]


def model_of(family):
    model = tiny(family).train()
    if family == "mixtral":
        model.config.output_router_logits = True
        model.config.router_aux_loss_coef = model.router_aux_loss_coef = 0.5
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    return model


def weights_of(model):
    return torch.cat([weights.detach().flatten() for weights in model.parameters()])


def by_hand(family):
    """One sequence at a time, with none of this package's weighting."""
    model = model_of(family)
    optimizer = torch.optim.SGD(model.parameters(), lr=RATE)
    rows = [row["input_ids"] for row in split_of().iter_rows() if not row["repeat"]]
    for first in [*range(0, len(rows), GLOBAL_BATCH)] * EPOCHS:
        step = [torch.tensor([ids]) for ids in rows[first : first + GLOBAL_BATCH]]
        counts = [ids.numel() - (family != "bert") for ids in step]
        for ids, count in zip(step, counts, strict=True):
            (model(ids, labels=ids).loss * count / sum(counts)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return weights_of(model)


def own_loop(model, folder, **options):
    wrapped = DistributedDataParallel(model, **options)
    optimizer = torch.optim.SGD(model.parameters(), lr=RATE)
    for step in Steps(split_of(), wrapped, 2, epochs=EPOCHS):
        for batch in step:
            step.track(wrapped(**batch).loss).backward()
        optimizer.step()
        optimizer.zero_grad()


def static_graph(model, folder):
    own_loop(model, folder, static_graph=True)


def _arguments(folder, model):
    size = 1 if model.config.model_type == "mixtral" else 2  # A router's term is that of its batch.
    how = {"optim": "sgd", "learning_rate": RATE, "lr_scheduler_type": "constant"}
    how |= {"max_grad_norm": 0, "num_train_epochs": EPOCHS, "per_device_train_batch_size": size}
    return how | {"output_dir": folder, "use_cpu": True, "save_strategy": "no", "bf16": False}


def trainer(model, folder):
    from transformers import TrainingArguments

    from ray_equal_split.torch.huggingface import SplitTrainer

    args = TrainingArguments(**_arguments(folder, model))
    SplitTrainer(model, args, train_dataset=split_of()).train()


def trl(model, folder):
    from byte_tokenizer import byte_tokenizer
    from trl import SFTConfig

    from ray_equal_split.torch.trl import SplitSFTTrainer

    how = {"train_dataset": split_of(), "processing_class": byte_tokenizer()}
    args = SFTConfig(**_arguments(folder, model))
    SplitSFTTrainer(model, args, **how).train()


def _weighted_loader(model):
    return data_loader(split_of(), 2, collate_fn=PackedCollator.for_model(model), weighted=True)


def accelerate(model, folder):
    from accelerate import Accelerator

    loader = _weighted_loader(model)
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=loader.grad_accum)
    optimizer = torch.optim.SGD(model.parameters(), lr=RATE)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    for _ in range(EPOCHS):
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(**batch).loss)
                optimizer.step()
                optimizer.zero_grad()


def lightning(model, folder):
    import lightning

    class Module(lightning.LightningModule):
        def training_step(self, batch):
            return self.model(**batch).loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=RATE)

    module, loader = Module(), _weighted_loader(model)
    module.model = model
    how = {"accelerator": "cpu", "strategy": "ddp", "devices": dist.get_world_size()}
    how |= {"logger": False, "enable_checkpointing": False, "max_epochs": EPOCHS}
    lightning.Trainer(accumulate_grad_batches=loader.grad_accum, **how).fit(module, loader)


def tabular():
    torch.manual_seed(0)
    rows = {"x": torch.randn(16, 4).tolist(), "labels": torch.randint(3, (16,)).tolist()}
    model = torch.nn.Linear(4, 3, dtype=torch.float64)
    wrapped = DistributedDataParallel(model) if dist.is_initialized() else model
    optimizer = torch.optim.SGD(model.parameters(), lr=RATE)
    for step in Steps(split_of(ray.data.from_arrow(pa.table(rows))), wrapped, 2, own_loss=True):
        for batch in step:
            losses = cross_entropy(wrapped(batch["x"]), batch["labels"], reduction="none")
            step.track(losses[~batch["repeat"]].sum() / batch["num_items_in_batch"]).backward()
        optimizer.step()
        optimizer.zero_grad()
    return weights_of(model)


def unruly_last_rank():
    """Rank 0 alone reads the losses, while the last rank misbehaves in another way in each step."""
    model, losses = DistributedDataParallel(model_of("llama")), []
    is_unruly = dist.get_rank() == dist.get_world_size() - 1 > 0
    for step in Steps(split_of(), model, 99, epochs=EPOCHS):
        with contextlib.suppress(KeyError):
            for batch in step:
                loss = model(**batch).loss
                if not (is_unruly and step.number == 0):
                    step.track(loss)
                loss.backward()
                if is_unruly and step.number == 1:
                    raise KeyError
                if is_unruly and step.number == 2:
                    break
        if is_unruly and step.number == 3:
            list(step)
        losses += [step.loss] if dist.get_rank() == 0 else []
        dist.barrier()
    return torch.tensor(losses)


def by_task():
    """Each step's figures. Ranks see different tasks, and the last rank alone reads the losses."""
    table = TABLE.append_column("task", [[f"task {n % 5}" for n in range(len(TABLE))]])
    ds, model = pack(ray.data.from_arrow(table), 32, max_sequences=1), model_of("llama")
    replicas = 2 if dist.get_world_size() == 2 else 1
    steps, found = Steps(split_of(ds, replicas=replicas), model, 2, max_steps=5, by="task"), []
    for step in steps:
        for batch in step:
            step.track(model(**batch))
        is_last = dist.get_rank() == dist.get_world_size() - 1
        found.append([step.tokens_by, step.input_tokens, step.loss_by if is_last else None])
        if step.number == 2:
            steps.change(global_batch=2)
    return found, steps.tokens_seen_by, validation_loss(split_of(ds), model, by="task")


def unequal_changes():
    """The errors if the last rank passes another value, and if it makes no change at all."""
    errors = []
    for others in ({"global_batch": 3}, {}):
        steps = Steps(split_of(), model_of("llama"))
        next(steps)
        steps.change(
            **others if dist.get_rank() == dist.get_world_size() - 1 else {"global_batch": 2}
        )
        try:
            next(steps)
        except SplitError as error:
            errors.append(str(error))
    return errors


def sums_on_hosts():
    """As under NCCL, where the ranks sum through a tree of their own. One may fail to join."""
    found, is_last = [], dist.get_rank() == dist.get_world_size() - 1
    for fails in (False, True):
        group, timeout = dist.new_group(), timedelta(seconds=2 if fails else 60)
        network = {"GLOO_SOCKET_IFNAME": "none"} if fails and is_last else {}
        with (
            mock.patch.object(host_group, "_FAN_OUT", 2),
            mock.patch.object(host_group, "_CONNECT_TIMEOUT", timeout),
            mock.patch.object(ranks, "CPU", torch.device("cpu", 0)),  # So the device seems another.
            mock.patch.object(ranks, "device_for", lambda *_: torch.device("cpu")),
            mock.patch.dict(os.environ, network),
            warnings.catch_warnings(record=True) as caught,
        ):
            warnings.simplefilter("always")
            ranks.summed([0], group, None)
            with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as on_device:
                sums = [ranks.summed([1, dist.get_rank() + n], group, None) for n in range(3)]
        found.append((sums, on_device.call_count, len(caught)))
    return found


CASES = {
    "llama": (own_loop, static_graph, trainer, trl, accelerate, lightning),
    "bert": (own_loop, trainer),
    "mixtral": (own_loop, trainer, trl),
}

if __name__ == "__main__":
    address, folder = sys.argv[1:]
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    ray.init(address, log_to_driver=False)
    found = {"tabular": tabular(), "losses": unruly_last_rank()}
    found |= {"by task": by_task(), "errors": unequal_changes(), "sums": sums_on_hosts()}
    for family, stacks in reversed(CASES.items()):
        for stack in stacks:
            stack(model := model_of(family), folder)
            found[family, stack.__name__] = weights_of(model)
    torch.save(found, Path(folder, f"{dist.get_rank()}.pt"))
