"""Chooses the collator's options for a model: by its family, or else by trying them on it."""

import copy
import inspect
import logging
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ..labels import AVERAGES, OWN_TERM
from .attention import MaskForm
from .rope import GRIDS

logger = logging.getLogger("ray_equal_split")

Options = dict[str, Any]

# By `model_type`. release_tests/test_families.py holds each to the loss of its sequences alone.
DECODERS = (
    *("cohere", "deepseek_v3", "falcon", "gemma", "gemma2", "gemma3_text", "glm4", "gpt2"),
    *("gpt_neox", "gpt_oss", "gptj", "granite", "llama", "mistral", "mixtral", "olmo2", "olmoe"),
    *("opt", "phi", "phi3", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "smollm3", "stablelm"),
    "starcoder2",
)
VISION = ("qwen2_5_vl", "qwen2_vl", "qwen3_vl")
ENCODERS = ("bert", "distilbert", "electra", "modernbert")
UNPACKED = (
    "bamba",
    "bloom",
    "falcon_h1",
    "lfm2",
    "mamba",
    "mamba2",
    "mpt",
    "qwen3_next",
    "roberta",
)
_UNPACKED_ENCODERS = ("roberta",)
_AVERAGING = ("bert", "distilbert", "electra", "roberta")  # They ignore `num_items_in_batch`.

# A model with another head, such as a classifier's, may give one output for a whole row.
_DECODER_HEADS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
_ENCODER_HEADS = ("ForMaskedLM", "ForTokenClassification")
_VISION_INPUTS = ("pixel_values", "pixel_values_videos", *GRIDS, "second_per_grid_ts")
# Without one of these a model runs all the same, on other input.
MEDIA_INPUTS = (
    *_VISION_INPUTS,
    *("image_sizes", "image_position_ids", "pixel_attention_mask", "aspect_ratio_ids"),
    *("input_features", "input_values"),
)


def unwrapped(model: Any) -> Any:
    """The model inside DDP, FSDP, DeepSpeed, `torch.compile` and PEFT."""
    for name in ("module", "_orig_mod"):
        if isinstance(inner := dict(model.named_children()).get(name), torch.nn.Module):
            return unwrapped(inner)
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def reaches_of(config: Any, causal: bool) -> dict[str, int | None]:
    """For each type of layer that the model has, how many positions away it still sees a token."""
    config = _text_config(config)
    window = getattr(config, "sliding_window", None) or None
    reach = window and window - causal  # A decoder's window includes the token itself.
    usual = "sliding_attention" if window else "full_attention"
    layers = getattr(config, "layer_types", None) or [usual]
    return {layer: reach if layer == "sliding_attention" else None for layer in sorted(set(layers))}


def follows_columns(config: Any) -> bool:
    """Whether its attention goes by a token's column in the row, as Llama 4's temperature does."""
    return bool(getattr(_text_config(config), "attn_temperature_tuning", False))


class Choice:
    """What can be told of a model, or of its config alone, without running it."""

    def __init__(self, model: Any) -> None:
        self._model = model if isinstance(model, torch.nn.Module) else None
        self._inner = None if self._model is None else unwrapped(model)
        self._config = model if self._model is None else getattr(self._inner, "config", None)
        if self._model is None and not hasattr(model, "model_type"):
            raise TypeError(
                f"for_model takes a torch model or a Transformers config, not {model!r:.60}"
            )
        self._text = _text_config(self._config)
        self._family = getattr(self._config, "model_type", None)
        self._attention = str(getattr(self._text, "_attn_implementation", None))
        self._is_flash = "flash" in self._attention

    def options(self, passes: Callable[[Options], bool]) -> Options:
        """The best options that are known to be right, or else that `passes` has found right."""
        if (known := self._known()) is not None:
            return self._usual() | known
        if self._model is not None:
            for options in self._candidates():
                if passes(self._usual() | options):
                    return self._usual() | options
        name = type(self._config if self._inner is None else self._inner).__name__
        logger.info("Packs are not known to be safe with %s, so each sequence gets a row.", name)
        return self._usual() | self._unpacked()

    def loss_marks(self, probe: Callable[[], frozenset[str]]) -> frozenset[str]:
        """What the model's loss does besides obeying `num_items_in_batch`. `probe` runs it."""
        is_listed = self._family in (*DECODERS, *VISION, *ENCODERS, *UNPACKED)
        if self._model is not None and not (
            is_listed and self._is_stock(_DECODER_HEADS + _ENCODER_HEADS)
        ):
            return probe()
        has_router = getattr(self._text, "output_router_logits", False)
        return frozenset([AVERAGES] * (self._family in _AVERAGING) + [OWN_TERM] * has_router)

    @property
    def is_known(self) -> bool:
        return self._known() is not None

    def _known(self) -> Options | None:
        family = self._family
        # It would cut the batch's bounds into pieces, as it does every tensor.
        if isinstance(self._model, torch.nn.DataParallel) or follows_columns(self._config):
            return self._unpacked()
        if family in UNPACKED and not self._has_fused_kernels:
            return self._unpacked()
        if not self._is_stock(_ENCODER_HEADS if family in ENCODERS else _DECODER_HEADS):
            return None
        if family in ENCODERS:
            return self._unpacked() if self._is_flash else self._encoder()
        if family in VISION:
            return self._decoder() | self._vision()
        return self._decoder() | self._sharing() if family in DECODERS else None

    def _candidates(self) -> Iterator[Options]:
        if self._is_encoder:
            yield from () if self._is_flash else [self._encoder()]
        elif self._has_three_axes:
            yield self._decoder() | self._vision()
        else:
            yield from [self._decoder() | self._sharing()] if self._sharing() else ()
            yield self._decoder()
            if self._has_fused_kernels:
                yield {"flatten": True, "seq_idx": True}

    def _is_stock(self, heads: tuple[str, ...]) -> bool:
        """Whether it is Transformers' own class, with one of `heads` and the usual attention."""
        config, text = self._config, self._text
        if self._inner is None:
            names = getattr(config, "architectures", None) or heads
            owner = type(config)
        else:
            # `fully_shard` puts a class of its own before the model's.
            classes = type(self._inner).__mro__
            owner = next(c for c in classes if not c.__module__.startswith("torch.distributed"))
            names = [owner.__name__]
        is_changed = (
            getattr(text, "alibi", False)
            or getattr(text, "use_bidirectional_attention", False)
            or not getattr(text, "is_causal", True)
            or (self._family in ENCODERS and getattr(text, "is_decoder", False))
        )
        is_own = owner.__module__.startswith("transformers.models.")
        return is_own and not is_changed and all(name.endswith(heads) for name in names)

    @property
    def _is_encoder(self) -> bool:
        if self._family in (*ENCODERS, *_UNPACKED_ENCODERS):
            return not getattr(self._config, "is_decoder", False)
        names = [type(self._inner).__name__, *(getattr(self._config, "architectures", None) or ())]
        return names[self._inner is None and len(names) > 1].endswith("ForMaskedLM")

    @property
    def _has_three_axes(self) -> bool:
        modules = () if self._inner is None else self._inner.modules()
        return self._family in VISION or any(hasattr(part, "get_rope_index") for part in modules)

    @property
    def _has_fused_kernels(self) -> bool:
        """Whether it could have them. State-space layers start anew at `seq_idx` only on a GPU."""
        return self._inner is not None and any(p.is_cuda for p in self._inner.parameters())

    def _usual(self) -> Options:
        pad = getattr(self._text, "pad_token_id", None)
        size = getattr(self._text, "vocab_size", None) or 0
        inputs = ["token_type_ids"] if getattr(self._config, "type_vocab_size", 0) else []
        inputs += _VISION_INPUTS if self._has_three_axes else ()
        if self._inner is not None and not self._has_three_axes:
            taken = inspect.signature(self._inner.forward).parameters
            media = [name for name in MEDIA_INPUTS if name in taken]
            # Beside images, token types say where those lie.
            inputs += media + [name for name in taken if media and name.endswith("token_type_ids")]
        elif hasattr(self._config, "vision_config"):
            inputs += MEDIA_INPUTS
        return {
            "pad_token_id": pad if isinstance(pad, int) and 0 <= pad < size else 0,
            "plain_scalars": True,
            "optional_columns": tuple(dict.fromkeys(inputs)),
            "max_positions": None if self._family in UNPACKED else self._max_positions,
        }

    @property
    def _max_positions(self) -> int | None:
        """From this position on, the model fails or changes the rotation of all positions."""
        config = self._text
        rope = getattr(config, "rope_parameters", None) or {}
        if rope.get("rope_type") == "longrope":
            return rope.get("original_max_position_embeddings") or config.max_position_embeddings
        most = getattr(config, "max_position_embeddings", None)
        return most if isinstance(most, int) and most > 0 else None

    def _unpacked(self) -> Options:
        vision = self._vision() if self._has_three_axes else {}
        return {"unpack": True, "causal": not self._is_encoder} | vision

    def _decoder(self) -> Options:
        return {"flatten": self._is_flash}

    def _vision(self) -> Options:
        return {"mrope": copy.deepcopy(self._config)}

    def _encoder(self) -> Options:
        return {"causal": False, "mask_form": self._mask_form(causal=False)}

    def _sharing(self) -> Options:
        """What packs with shared prefixes need. Other kernels than these take no mask."""
        layers = set(reaches_of(self._config, True)) - {"full_attention", "sliding_attention"}
        takes_masks = self._attention in ("None", "eager", "sdpa", "flex_attention")
        is_able = takes_masks and self._family is not None and not layers
        return {"mask_form": self._mask_form(causal=True)} if is_able else {}

    def _mask_form(self, causal: bool) -> MaskForm:
        weights = () if self._inner is None else self._inner.parameters()
        dtypes = (weight.dtype for weight in weights if weight.is_floating_point())
        dtype = next(dtypes, getattr(self._config, "dtype", None))
        dtype = getattr(torch, dtype, None) if isinstance(dtype, str) else dtype
        dense = dtype or torch.float32
        is_flex = self._attention == "flex_attention"
        return MaskForm(None if is_flex else dense, reaches_of(self._config, causal))


def _text_config(config: Any) -> Any:
    return config.get_text_config() if hasattr(config, "get_text_config") else config
