"""Lets the FlashAttention path of Transformers run on a CPU, with kernels that are made of SDPA.

The kernels take the arguments of `flash_attn_func` and `flash_attn_varlen_func`, in their layout of
tokens before heads. So a test sees what a model tells the real kernels, and nothing of those.
"""

import importlib

import torch
import transformers.integrations.flash_attention as integration
import transformers.modeling_flash_attention_utils as utils
from torch.nn.functional import scaled_dot_product_attention
from transformers import PreTrainedModel

NAME = "flash_attention_2"


def flash_attn_func(
    q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0
):
    distance = torch.arange(q.shape[1])[:, None] - torch.arange(k.shape[1])
    left, right = (size if size >= 0 else torch.inf for size in window_size)
    is_seen = (distance <= left) & (-distance <= (0 if causal else right))
    q, k, v = (each.transpose(1, 2) for each in (q, k, v))
    k, v = (each.repeat_interleave(q.shape[1] // each.shape[1], 1) for each in (k, v))
    scale = softmax_scale or q.shape[-1] ** -0.5
    scores = q @ k.mT * scale
    capped = (
        softcap * torch.tanh(scores / softcap) - scores if softcap else torch.zeros_like(scores)
    )
    bias = capped.masked_fill(~is_seen, -torch.inf)
    return scaled_dot_product_attention(q, k, v, bias, dropout_p, scale=scale).transpose(1, 2)


def flash_attn_varlen_func(
    q,
    k,
    v,
    cu_seqlens_q,
    cu_seqlens_k,
    max_seqlen_q,
    max_seqlen_k,
    dropout_p=0.0,
    softmax_scale=None,
    causal=False,
    window_size=(-1, -1),
    softcap=0.0,
):
    lengths = cu_seqlens_q.diff().tolist()
    assert torch.equal(cu_seqlens_q, cu_seqlens_k) and cu_seqlens_q.dtype == torch.int32
    assert max(lengths) <= max_seqlen_q == max_seqlen_k
    sequences = zip(*(each[None].split(lengths, 1) for each in (q, k, v)), strict=True)
    how = dropout_p, softmax_scale, causal, window_size, softcap
    return torch.cat([flash_attn_func(*qkv, *how)[0] for qkv in sequences])


def install(monkeypatch):
    """From now on, a model can be made with `attn_implementation=NAME`."""
    kernels = flash_attn_func, flash_attn_varlen_func, None, utils._pad_input, utils._unpad_input
    monkeypatch.setattr(utils, "_lazy_imports", lambda *_, **__: kernels)
    monkeypatch.setattr(utils, "_loaded_implementation", None)
    utils.lazy_import_flash_attention(NAME)
    monkeypatch.setattr(
        PreTrainedModel,
        "_check_and_adjust_attn_implementation",
        lambda _, name, **__: name or "sdpa",
    )
    monkeypatch.setattr(integration, "get_target_dtype", lambda *_: None)  # Ours take float32.
    for family in ("gptj", "falcon"):  # These import the function only if the package is there.
        module = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
        name = "_flash_attention_forward"
        monkeypatch.setattr(module, name, getattr(utils, name), raising=False)
