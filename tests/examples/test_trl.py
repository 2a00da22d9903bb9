import json
import os

import finetune_trl
import pytest
import ray
from byte_tokenizer import byte_tokenizer
from fine_tuning import tiny_llama
from finetune_chat import CHATS
from transformers import LlamaForCausalLM, set_seed


@pytest.mark.job
@pytest.mark.timeout(600)
def test_a_job_that_loses_a_worker_has_the_losses_of_an_unbroken_one(cluster, tmp_path):
    model, died = str(tmp_path / "model"), tmp_path / "died"
    LlamaForCausalLM(tiny_llama()).save_pretrained(model)
    byte_tokenizer().save_pretrained(model)
    for name, chats in (("train", CHATS * 2), ("val", CHATS[:25])):
        (tmp_path / f"{name}.json").write_text(json.dumps(chats))
    ray.cloudpickle.register_pickle_by_value(finetune_trl)
    began = tmp_path / "began"

    def train(job):
        set_seed(0)  # Older versions of TRL draw LoRA's weights before they seed.
        return finetune_trl.train(job)

    def die_after_the_first_checkpoint(job):
        from transformers import Trainer

        step = Trainer.training_step

        def dying(self, *args):
            if died.exists() and self.args.process_index and not began.exists():
                began.write_text(str(self.state.global_step))
            if self.state.global_step == 5 and self.args.process_index and not died.exists():
                ray.train.get_all_reported_checkpoints()  # Waits until Train has recorded it.
                died.touch()
                os._exit(1)
            return step(self, *args)

        Trainer.training_step = dying
        return train(job)

    def losses(name, loop):
        files = (tmp_path / f"{name}.json" for name in ("train", "val"))
        log = finetune_trl.main(model, *files, str(tmp_path / name), loop).return_value
        return {(e["step"], k): e[k] for e in log for k in ("loss", "eval_loss") if k in e}

    whole = losses("whole", train)
    assert losses("broken", die_after_the_first_checkpoint) == pytest.approx(whole, abs=1e-4)
    (first_end, first), (_, second) = ((at, v) for (at, k), v in whole.items() if k == "eval_loss")
    assert began.read_text() == "4" and first_end > 5 and second < first
