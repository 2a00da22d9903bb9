"""Lightning's own checkpoints of a `data_loader`, in one process. tests/examples runs it on two."""

import importlib
import pickle

import lightning
import pyarrow as pa
import pytest
import ray
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from ray_equal_split import StateError, streaming_split
from ray_equal_split.torch import data_loader
from tests.helpers import flat
from tests.torch.uneven import first_tokens, uneven_packs

pytestmark = [
    pytest.mark.usefixtures("cluster"),
    pytest.mark.filterwarnings("ignore:::lightning"),
]

EPOCH = [[0, 1], [2, 3], [4, 5]]


class Recorder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.trained, self.validated = [], []

    def training_step(self, batch):
        self.trained.append(batch["id"].tolist())
        return (self.weight * batch["id"]).sum()

    def validation_step(self, batch):
        self.validated.append(batch["id"].tolist())

    def predict_step(self, batch):
        return batch["id"].tolist()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def loader_of(*, sized=True, deterministic=True, **options):
    ds = ray.data.from_arrow(pa.table({"id": range(6)}))
    ds = ds if sized else ds.map_batches(lambda batch: batch)
    return data_loader(streaming_split(ds, 1, deterministic=deterministic)[0], 2, **options)


def trainer_of(folder, **when):
    saver = ModelCheckpoint(folder, "{step}", save_top_k=-1, **when)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return lightning.Trainer(max_epochs=2, accelerator="cpu", callbacks=[saver], **quiet)


def fit(folder, *loaders, checkpoint=None, **when):
    module = Recorder()
    trainer_of(folder, **when).fit(module, *loaders, ckpt_path=checkpoint)
    return module


def test_a_resume_from_any_step_trains_on_the_rest(tmp_path):
    loader = loader_of(num_workers=1)
    assert fit(tmp_path, loader, every_n_train_steps=1).trained == EPOCH * 2
    for step in range(1, 6):
        resumed = fit(tmp_path / "again", loader, checkpoint=tmp_path / f"step={step}.ckpt")
        assert resumed.trained == (EPOCH * 2)[step:]


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("sized", [False, True])
def test_a_resume_after_an_epoch_trains_on_a_whole_one(tmp_path, sized, deterministic):
    loader, validation = (loader_of(sized=sized, deterministic=deterministic) for _ in range(2))
    whole = fit(tmp_path, loader, validation)
    assert whole.trained == EPOCH * 2
    assert whole.validated == EPOCH[:2] + EPOCH * 2  # The sanity check comes first.
    resumed = fit(tmp_path / "again", loader, validation, checkpoint=tmp_path / "step=3.ckpt")
    assert resumed.trained == EPOCH


def test_a_loader_without_a_length_resumes_from_any_step(tmp_path):
    fit(tmp_path, loader_of(sized=False), every_n_train_steps=1)
    for step in range(1, 6):
        saved = tmp_path / f"step={step}.ckpt"
        resumed = fit(tmp_path / "again", loader_of(sized=False), checkpoint=saved)
        assert resumed.trained == (EPOCH * 2)[step:]


@pytest.mark.parametrize("sized", [False, True])
def test_a_resume_in_mid_epoch_needs_determinism(tmp_path, sized):
    first, second = (loader_of(sized=sized, deterministic=False) for _ in range(2))
    fit(tmp_path, first, every_n_train_steps=1)
    with pytest.raises(StateError, match="deterministic=True"):
        fit(tmp_path / "again", second, checkpoint=tmp_path / "step=1.ckpt")


def test_epochs_of_unequal_length_are_whole(tmp_path):
    (split,) = streaming_split(uneven_packs(tmp_path), 1, deterministic=True, epoch_rows="count")
    loader = data_loader(split, 1, collate_fn=first_tokens)
    assert len(set(lengths := loader.lengths(2))) == 2
    trained = fit(tmp_path, loader).trained
    assert len(trained) == sum(lengths) and sorted(flat(trained)) == sorted([*range(60)] * 2)


def test_a_schedule_that_asks_for_the_step_count_does_not_lose_the_state(tmp_path, monkeypatch):
    def configure(self):
        assert self.trainer.estimated_stepping_batches == 6
        return torch.optim.SGD(self.parameters(), lr=0.1)

    monkeypatch.setattr(Recorder, "configure_optimizers", configure)
    fit(tmp_path, loader_of(), every_n_train_steps=1)
    for step in (1, 3, 5):
        resumed = fit(tmp_path / "again", loader_of(), checkpoint=tmp_path / f"step={step}.ckpt")
        assert resumed.trained == (EPOCH * 2)[step:]


@pytest.mark.parametrize("size", [1, 3])
def test_a_resume_at_another_batch_size_trains_on_the_rest(tmp_path, size):
    fit(tmp_path, loader := loader_of(), every_n_train_steps=1)
    other = data_loader(loader.dataset.split, size)
    resumed = fit(tmp_path / "again", other, checkpoint=tmp_path / "step=1.ckpt")
    assert flat(resumed.trained) == flat(EPOCH * 2)[2:]


def test_predict(tmp_path):
    assert trainer_of(tmp_path).predict(Recorder(), loader_of()) == EPOCH


def test_a_shuffle_buffer_allows_checkpoints_between_epochs(tmp_path):
    (split,) = streaming_split(ray.data.range(6), 1, deterministic=True)
    shuffle = {"local_shuffle_buffer_size": 4, "local_shuffle_seed": 0}
    loader = data_loader(split, 4, **shuffle)
    whole = fit(tmp_path, loader).trained
    assert split.summary().epoch == 1
    resumed = fit(tmp_path / "again", loader, checkpoint=tmp_path / f"step={len(loader)}.ckpt")
    assert resumed.trained == whole[len(loader) :]


def test_a_module_with_lightning_in_its_name_gets_no_other_states():
    names = {"__name__": "lightning_utils", "loader": loader_of(sized=False)}
    exec("rows = [loader.state_dict()['rows'] for _ in loader]", names)
    assert names["rows"] == [2, 4, 6]


def test_fabric_has_the_states_of_a_plain_loop_and_keeps_a_loaded_one():
    loader = loader_of(sized=False)
    wrapped = lightning.Fabric(accelerator="cpu").setup_dataloaders(loader)
    states = [loader.state_dict() for _ in range(2) for _ in wrapped]
    assert [state["rows"] for state in states] == [2, 4, 6] * 2
    loader.load_state_dict(states[3])
    assert [batch["id"].tolist() for batch in wrapped] == EPOCH[1:]


@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
def test_both_packages_load_a_callback_that_can_be_pickled(package):
    trainer = importlib.import_module(package).Trainer(accelerator="cpu", logger=False)
    (ours,) = (each for each in trainer.callbacks if type(each).__name__ == "SplitCallback")
    assert type(pickle.loads(pickle.dumps(ours))) is type(ours)


def test_a_short_validation_reads_the_same_rows_every_time(tmp_path):
    (split,) = streaming_split(uneven_packs(tmp_path), 1, deterministic=True)
    trainer, module = trainer_of(tmp_path), Recorder()
    trainer.limit_val_batches = 2
    trainer.fit(module, loader_of(), data_loader(split, 1, collate_fn=first_tokens))
    assert module.validated == module.validated[:2] * 3


def test_weights_for_another_accumulation_are_refused(tmp_path):
    (split,) = streaming_split(ray.data.range(6), 1, global_batch=4)
    with pytest.raises(ValueError, match=r"accumulate_grad_batches=loader\.grad_accum"):
        fit(tmp_path, data_loader(split, 2, weighted=True))
