"""GRPO: sample several answers to each prompt, and move toward the better ones of each group.

A step's rollouts are fixed before it trains, so `plan_step` shares them out. The answers to one
prompt form a group, whose prompt is stored and computed once.
"""

import pyarrow as pa
import ray.train.torch
import torch
import torch.distributed as dist
from fine_tuning import tiny_llama
from launch import cluster_arguments, fit
from local_ray import local_ray
from transformers import LlamaForCausalLM

from ray_equal_split import Packer, plan_step
from ray_equal_split.torch import PackedCollator, scored_tokens, sequence_logprobs

STEPS, PROMPTS, ROLLOUTS, ANSWER, MAX_TOKENS = 12, 4, 8, 4, 128  # So many prompts on each rank.


def roll_out(model, prompt):
    """One row: the prompt with each of its answers. A token in the lower half earns a reward."""
    sampling = {"do_sample": True, "top_k": 0, "min_new_tokens": ANSWER, "max_new_tokens": ANSWER}
    ids = model.generate(prompt.expand(ROLLOUTS, -1), pad_token_id=0, **sampling)
    labels = torch.where(torch.arange(ids.shape[1]) < len(prompt), -100, ids)
    rewards = (ids[:, -ANSWER:] < 128).float().mean(1)
    return {
        "input_ids": ids.flatten().tolist(),
        "labels": labels.flatten().tolist(),
        "part_lengths": [ids.shape[1]] * ROLLOUTS,
        "advantages": ((rewards - rewards.mean()) / (rewards.std() + 1e-4)).tolist(),
        "reward": rewards.mean().item(),
    }


def loop():
    torch.manual_seed(0)
    llama, rank, ranks = LlamaForCausalLM(tiny_llama()), dist.get_rank(), dist.get_world_size()
    model = ray.train.torch.prepare_model(llama, move_to_device=False)
    optimizer, rewards = torch.optim.AdamW(model.parameters(), lr=2e-2), []
    packer = Packer(MAX_TOKENS, share_prefix=True, per_sequence=["advantages"])
    collator = PackedCollator.for_model(model, sequence_columns=["advantages"])
    torch.manual_seed(rank)
    for _ in range(STEPS):
        prompts = [torch.randint(3, 250, (length,)) for length in torch.randint(8, 60, (PROMPTS,))]
        gathered = [None] * ranks
        dist.all_gather_object(gathered, [roll_out(llama, prompt) for prompt in prompts])
        groups = pa.Table.from_pylist([row for rows in gathered for row in rows])
        rewards.append(sum(groups["reward"].to_pylist()) / len(groups))

        for micro in plan_step(packer.lengths(groups), ranks, MAX_TOKENS)[rank]:
            # With too few groups one is empty. It runs all the same, since its peers wait for it.
            batch = collator(packer(groups.take(micro or [0])))
            advantages = batch.pop("advantages") * bool(micro)
            logprobs = sequence_logprobs(model(**batch).logits, batch)
            gain = advantages * logprobs / scored_tokens(batch, per_sequence=True)
            (-gain.sum() * ranks / (len(groups) * ROLLOUTS)).backward()  # DDP divides by `ranks`.
        optimizer.step()
        optimizer.zero_grad()
    return rewards


if __name__ == "__main__":
    args = cluster_arguments()
    with local_ray(args.address, log_to_driver=False):
        for step, reward in enumerate(fit(loop, 2, storage=args.storage, gpus=False)):
            print(f"step {step}: reward {reward:.3f}")
