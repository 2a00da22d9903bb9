"""No model is trusted for its class, and whatever the check cannot establish counts as failed."""

import pickle
from types import SimpleNamespace

import pyarrow as pa
import pytest
import ray
import torch
import transformers
from tiny_lm import TinyLM
from torch.nn.functional import cross_entropy, scaled_dot_product_attention
from transformers import AttentionInterface, LlamaForCausalLM, TrainingArguments

from ray_equal_split import Packer, pack, streaming_split
from ray_equal_split.torch import PackedCollator, Steps, check_isolation, validation_loss
from ray_equal_split.torch.huggingface import SplitTrainer
from ray_equal_split.torch.tensors import moved
from release_tests.one_by_one import gradient_error
from tests.torch.models import EXPERTS, SIZES, tiny
from tests.torch.test_meaning import alone, packs_of, tokens
from tests.torch.test_steps import SEQUENCES, losses_of, mean_alone, split_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def maskless(module, query, key, value, mask, scaling, **_):
    seen = scaled_dot_product_attention(query, key, value, mask, is_causal=mask is None)
    return seen.transpose(1, 2), None


def with_own_attention():
    AttentionInterface.register("maskless", maskless)
    return tiny("llama", attn_implementation="maskless")


def at_zero(model, *names):
    for name, weights in model.named_parameters():
        if any(part in name for part in names):
            torch.nn.init.zeros_(weights)
    return model


class Own(torch.nn.Module):
    """A model of one's own, which needs positions and computes its loss in one of several ways."""

    def __init__(self, reduction="mean", leaks=False):
        super().__init__()
        torch.manual_seed(0)
        self.inner, self.reduction, self.leaks = TinyLM(64, 64), reduction, leaks

    def forward(self, input_ids, position_ids, labels=None, **_):
        logits, loss = self.inner(input_ids, None if self.leaks else position_ids), None
        if labels is not None:
            predictions = logits[:, :-1].flatten(0, 1)
            loss = cross_entropy(predictions, labels[:, 1:].flatten(), reduction=self.reduction)
        return SimpleNamespace(logits=logits, loss=loss)


def test_an_attention_function_that_gets_no_mask_is_unpacked_with_one_warning(warned):
    model = with_own_attention()
    collator, _ = (PackedCollator.for_model(model) for _ in range(2))
    assert collator.unpack and gradient_error(model, collator) < 1e-4
    (message,) = warned.messages
    assert "a row of its own" in message and "see another" in message
    assert PackedCollator.for_model(model.config).unpack


def test_a_model_is_checked_again_when_it_has_been_patched():
    model = tiny("llama")
    assert not PackedCollator.for_model(model).unpack
    usual = model.model.forward
    model.model.forward = lambda input_ids, attention_mask, **_: usual(input_ids, attention_mask)
    assert PackedCollator.for_model(model).unpack


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: at_zero(Own(leaks=True), "mix"), "see another"),
        (lambda: at_zero(tiny("lfm2"), "conv.out_proj"), "see another"),
        (lambda: at_zero(tiny("llama"), "o_proj"), "could not be seen"),
        (lambda: tiny("llama").to("meta"), "meta device"),
    ],
)
def test_a_leak_that_cannot_show_yet_is_no_pass(make, message):
    model = make()
    before = {name: weights.clone() for name, weights in model.state_dict().items()}
    assert PackedCollator.for_model(model).unpack
    with pytest.raises(ValueError, match=message):
        check_isolation(model)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_small_leak_is_told_from_the_rounding_of_experts():
    sizes = SIZES | EXPERTS | {"num_experts": 4, "num_dense_layers": 0, "initializer_range": 0.05}
    config = transformers.Lfm2MoeConfig(**sizes, layer_types=["conv", "full_attention"])
    assert PackedCollator.for_model(transformers.Lfm2MoeForCausalLM(config).bfloat16()).unpack

    def rounding(share):
        """As if each token's kernel depended on all tokens of the batch."""

        def hook(module, inputs, output):
            draw = torch.Generator().manual_seed(int(inputs[0].sum()))
            return output * (1 + share * torch.randn(output.shape, generator=draw))

        model = Own()
        model.inner.register_forward_hook(hook)
        return model

    assert not PackedCollator.for_model(rounding(0.005)).unpack
    assert PackedCollator.for_model(rounding(0.5)).unpack  # No leak could be seen through this.


def test_a_leak_that_only_training_has_is_found_and_changes_no_buffer():
    class Normed(Own):
        def forward(self, input_ids, position_ids):
            logits = self.inner(input_ids, position_ids)
            self.calls += 1
            return logits - logits.mean(1, keepdim=True) if self.training else logits

    model = Normed()
    model.register_buffer("calls", torch.zeros(()))
    with pytest.raises(ValueError, match="see another"):
        check_isolation(model.eval())
    assert not (model.training or model.calls)


def test_a_routers_loss_sees_no_padding():
    model = tiny("mixtral")
    model.config.output_router_logits = True
    packs = packs_of(16, input_ids=tokens(15, 4))
    assert PackedCollator.for_model(model)(packs)["input_ids"].numel() == 19


def test_a_sequence_that_would_switch_longrope_is_refused():
    rope = {"rope_type": "longrope", "rope_theta": 100.0, "original_max_position_embeddings": 32}
    rope |= {"short_factor": [1.0] * 8, "long_factor": [9.0] * 8}
    lengths = {"max_position_embeddings": 128, "original_max_position_embeddings": 32}
    config = transformers.Phi3Config(**SIZES, **lengths, rope_parameters=rope)
    model, packs = transformers.Phi3ForCausalLM(config).eval(), packs_of(input_ids=tokens(33))
    with pytest.raises(ValueError, match=r"33 tokens.*longest_sequence=None"):
        PackedCollator.for_model(model)(packs)
    batch = PackedCollator.for_model(model, longest_sequence=None)(packs)
    torch.testing.assert_close(model(**batch, num_items_in_batch=1).loss, alone(model, tokens(33)))


def test_weights_for_tokens_are_applied_or_refused():
    binary = packs_of(input_ids=[[5, 6, 7, 8]], loss_weights=[[0.0, 0.0, 0.0, 1.0]])
    with pytest.raises(ValueError, match=r"mask_column=\['loss_weights'\]"):
        PackedCollator()(binary)
    labels = PackedCollator(mask_column=["loss_weights"])(binary)["labels"]
    assert labels.tolist() == [[-100, -100, -100, 8]]
    for name in ("loss_weights", "loss_mask"):
        packs = packs_of(input_ids=[[5, 6, 7]], **{name: [[0.0, 0.5, 1.0]]})
        with pytest.raises(ValueError, match=rf"extra_columns=\['{name}'\]"):
            PackedCollator()(packs)
        assert PackedCollator(extra_columns=[name])(packs)[name].tolist() == [[0, 0.5, 1]]


def test_a_response_mask_shares_prefixes_as_a_completion_mask_does():
    def shared(name):
        row = {
            "input_ids": [3, 4, 5, 6, 3, 4, 5, 7],
            "part_lengths": [4, 4],
            name: [0, 0, 0, 1] * 2,
        }
        return Packer(64, share_prefix=True)(pa.Table.from_pylist([row]))["seq_shared"].to_pylist()

    assert shared("response_mask") == shared("completion_mask") == [[0, 2]]


def test_a_column_named_source_can_be_read_and_does_not_reach_the_loss():
    model, packs = tiny("llama"), packs_of(input_ids=tokens(5), source=["web"])
    made = PackedCollator.for_model(model, sequence_columns=["source"])(packs)
    for batch in (made, moved(made, "cpu"), pickle.loads(pickle.dumps(made)), made | {}):
        assert batch["source"] == ["web"]
        found = model(**batch, num_items_in_batch=1).loss
        torch.testing.assert_close(found, alone(model, tokens(5)))


@pytest.mark.usefixtures("cluster")
class TestInALoop:
    def test_a_collator_that_leaks_is_refused_unless_the_check_is_off(self):
        model, how = with_own_attention(), {"collate_fn": PackedCollator()}
        with pytest.raises(ValueError, match=r"see another.*check_isolation=False"):
            next(Steps(split_of(global_batch=4), model, **how))
        with pytest.raises(ValueError, match="see another"):
            validation_loss(split_of(), model, **how)
        model.register_forward_hook(lambda *_: pytest.fail("the model was run"))
        for given in (how, {}):
            assert next(Steps(split_of(global_batch=4), model, check_isolation=False, **given))

    @pytest.mark.parametrize("leaks", [False, True])
    def test_a_model_that_needs_positions_and_returns_a_mean(self, leaks):
        model, total = Own(leaks=leaks), 0
        for ids in map(torch.tensor, zip(SEQUENCES)):
            total += model(ids, torch.arange(ids.numel())[None], ids).loss.item() * (
                ids.numel() - 1
            )
        expected = pytest.approx(total / sum(len(ids) - 1 for ids in SEQUENCES), abs=1e-5)
        assert validation_loss(split_of(), model, 3) == expected
        assert losses_of(Steps(split_of(global_batch=99), model, 3), model)[0] == expected

    def test_a_loss_that_cannot_be_established_is_refused(self):
        with pytest.raises(ValueError, match=r"neither a mean nor a sum.*own_loss=True"):
            next(Steps(split_of(global_batch=4), Own("sum")))
        assert next(Steps(split_of(global_batch=4), Own("sum"), own_loss=True)).tokens

    def test_a_model_that_drops_the_count_only_in_evaluation(self):
        class Patched(LlamaForCausalLM):
            def forward(self, num_items_in_batch=None, **inputs):
                count = num_items_in_batch if self.training else None
                return super().forward(**inputs, num_items_in_batch=count)

        model, plain = Patched(tiny("llama").config), tiny("llama")
        model.load_state_dict(plain.state_dict())
        assert validation_loss(split_of(), model, 3) == pytest.approx(mean_alone(plain), abs=1e-5)

    def test_a_loss_in_float16_does_not_overflow(self):
        expected = mean_alone(model := tiny("llama"))
        model.register_forward_hook(
            lambda _, __, out: None if out.loss is None else setattr(out, "loss", out.loss.half())
        )
        assert validation_loss(split_of(), model, 3) == pytest.approx(expected, abs=0.01)

    def test_an_encoder_under_a_collator_of_ones_own(self):
        def collate(rows):
            ids = [torch.tensor(each) for each in rows["input_ids"].to_pylist()]
            labels = torch.nn.utils.rnn.pad_sequence(ids, True, -100)
            return {"input_ids": labels.clamp(0), "attention_mask": labels > 0, "labels": labels}

        def first_step(size):
            ds = ray.data.from_arrow(pa.table({"input_ids": SEQUENCES}))
            split, model = streaming_split(ds, 1, global_batch=99)[0], tiny("bert")
            step = next(Steps(split, model, size, collate_fn=collate))
            return step.tokens, losses_of([step], model)[0]

        assert first_step(1) == pytest.approx(first_step(99), abs=1e-5)
        assert first_step(1)[0] == sum(map(len, SEQUENCES))

    def test_a_model_is_run_for_its_check_only_once(self):
        model, calls = tiny("llama"), []
        model.register_forward_hook(lambda *_: calls.append(torch.is_grad_enabled()))
        losses_of(Steps(split_of(global_batch=4), model, epochs=2), model)
        assert 0 < calls.count(False) <= 16
        split, calls[:] = split_of(), []
        validation_loss(split, model, 99)
        next(Steps(split_of(global_batch=4), model))
        assert len(calls) == 1

    @pytest.mark.parametrize("stack", ["Steps", "Trainer"])
    def test_a_model_that_starts_at_zero_gets_packs_once_it_can_be_judged(self, stack, tmp_path):
        model, packed = at_zero(tiny("llama"), "o_proj"), []
        model.register_forward_pre_hook(
            lambda _, __, batch: packed.extend(["use_cache" in batch] * torch.is_grad_enabled()),
            with_kwargs=True,
        )
        split = split_of(global_batch=2)
        if stack == "Steps":
            losses_of(Steps(split, model, 2), model)
        else:
            how = {"use_cpu": True, "save_strategy": "no", "num_train_epochs": 1}
            SplitTrainer(model, TrainingArguments(tmp_path, **how), train_dataset=split).train()
        assert packed[:2] == [False, True] and all(packed[1:])

    def test_a_trainer_corrects_a_mean_under_a_collator_that_was_made_by_hand(self, tmp_path):
        def loss(size):
            model, rows = tiny("bert"), pa.table({"input_ids": SEQUENCES, "labels": SEQUENCES})
            model.train = lambda *_: model  # No dropout.
            (split,) = streaming_split(pack(ray.data.from_arrow(rows), 16), 1, global_batch=4)
            how = {"use_cpu": True, "save_strategy": "no", "per_device_train_batch_size": size}
            args = TrainingArguments(tmp_path, max_steps=1, **how)
            collator = PackedCollator(unpack=True, causal=False)
            return SplitTrainer(model, args, collator, split).train().training_loss

        assert loss(1) == pytest.approx(loss(4), rel=1e-5)
