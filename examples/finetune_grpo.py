"""GRPO: sample several answers to each prompt, and move toward the better ones of each group.

Each step has the same prompts on any number of ranks. The answers to one prompt
form a group, whose prompt is stored and computed once.
"""

import pyarrow as pa
import ray.train.torch
import torch
import torch.distributed as dist
from fine_tuning import tiny_llama
from launch import cluster_arguments, fit
from local_ray import local_ray
from transformers import LlamaForCausalLM

from ray_equal_split import EqualSplitConfig, Packer
from ray_equal_split.torch import PackedCollator, Steps, scored_tokens, sequence_logprobs

STEPS, PROMPTS, ROLLOUTS, ANSWER, MAX_TOKENS = 12, 8, 8, 4, 128  # So many prompts in a step.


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
    split = ray.train.get_dataset_shard("prompts")
    for step in Steps(split, model, 2, collate_fn=pa.Table.to_pydict, own_loss=True):
        reward, weight = torch.zeros(()), ranks / step.sequences  # DDP divides by `ranks`.
        for rows in step:
            groups = [roll_out(llama, torch.tensor(prompt)) for prompt in rows["prompt"]]
            for group, is_repeat in zip(groups, rows["repeat"], strict=True):
                group["advantages"] = [0.0] * ROLLOUTS if is_repeat else group["advantages"]
                reward += 0 if is_repeat else group["reward"]
            batch = collator(packer(pa.Table.from_pylist(groups)))
            advantages = batch.pop("advantages")
            logprobs = sequence_logprobs(model(**batch).logits, batch)
            gain = advantages * logprobs / scored_tokens(batch, per_sequence=True)
            (-gain.sum() * weight / ROLLOUTS).backward()
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(reward)
        rewards.append(reward.item() / step.sequences)
    return rewards


if __name__ == "__main__":
    args = cluster_arguments()
    torch.manual_seed(0)
    prompts = [
        torch.randint(3, 250, (n,)).tolist() for n in torch.randint(8, 60, (STEPS * PROMPTS,))
    ]
    with local_ray(args.address, log_to_driver=False):
        data = {"prompts": ray.data.from_arrow(pa.table({"prompt": prompts}))}
        job = {"datasets": data, "dataset_config": EqualSplitConfig(global_batch=PROMPTS)}
        for step, reward in enumerate(fit(loop, 2, storage=args.storage, gpus=False, **job)):
            print(f"step {step}: reward {reward:.3f}")
