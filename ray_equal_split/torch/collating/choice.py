"""Suggests layouts for a model, from its config. Only the check in `checking/` accepts one."""

import copy
import inspect
from collections.abc import Iterator
from importlib.metadata import version
from typing import Any

import torch
from packaging.version import Version

from ..._common.names import POSITION_IDS
from ..labels import AVERAGES, OWN_TERM
from ..wrappers import unwrapped
from .attention import MaskForm
from .rope import GRIDS

Options = dict[str, Any]

# By `model_type`, for when there is only a config and no model to run.
# release_tests/test_families.py holds each to the loss of its sequences alone.
DECODERS = (
    *("cohere", "deepseek_v3", "falcon", "gemma", "gemma2", "gemma3_text", "glm4", "gpt2"),
    *("gpt_neox", "gpt_oss", "gptj", "granite", "llama", "mistral", "mixtral", "olmo2", "olmoe"),
    *("opt", "phi", "phi3", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "smollm3", "stablelm"),
    "starcoder2",
)
VISION = ("qwen2_5_vl", "qwen2_vl", "qwen3_vl")
ENCODERS = ("bert", "distilbert", "electra", "modernbert")
UNPACKED = (
    *("bamba", "bloom", "falcon_h1", "lfm2", "mamba", "mamba2", "mpt", "qwen3_next", "roberta"),
)
# These leak in Transformers 5.20, without and with FlashAttention, and no longer in 5.27.
_ONCE_LEAKED = {False: ("falcon", "gpt_oss", "opt"), True: ("gptj",)}
_UNPACKED_ENCODERS = ("roberta",)
_AVERAGING = ("bert", "distilbert", "electra", "roberta")  # They ignore `num_items_in_batch`.
_SWITCHING = ("longrope", "dynamic")  # Kinds of RoPE that follow the longest sequence of a batch.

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

    def candidates(self) -> Iterator[Options]:
        """The layouts of packs that may suit the model, with the most useful first."""
        if self._is_encoder:
            yield from () if self._is_flash else [self._encoder()]
        elif self._has_three_axes:
            yield self._decoder() | self._vision()
        else:
            yield from [self._decoder() | self._sharing()] if self._sharing() else ()
            yield self._decoder()
            # State-space layers start anew at `seq_idx`, but only in their kernels for a GPU.
            if self._inner is not None and any(each.is_cuda for each in self._inner.parameters()):
                yield {"flatten": True, "seq_idx": True}

    def unchecked(self, is_wary: bool) -> Options:
        """The layout if nothing is run. An unknown family gets packs unless the caller is wary."""
        is_unsafe = self._family in UNPACKED or follows_columns(self._config)
        is_unsafe |= self._leaks_in_this_version
        is_unsafe |= isinstance(self._model, torch.nn.DataParallel)
        if is_unsafe or (is_wary and not self.is_listed):
            return self.unpacked()
        return next(self.candidates(), self.unpacked()) if self.is_listed else {}

    @property
    def _leaks_in_this_version(self) -> bool:
        leaked = self._family in _ONCE_LEAKED[self._is_flash]
        return leaked and Version(version("transformers")) < Version("5.27")

    @property
    def is_listed(self) -> bool:
        """Whether it is one of Transformers' own models that the release tests cover."""
        heads = _ENCODER_HEADS if self._family in ENCODERS else _DECODER_HEADS
        has_usual_attention = self._takes_masks or self._is_flash
        is_family = self._family in (*DECODERS, *VISION, *ENCODERS)
        return is_family and has_usual_attention and self._is_stock(heads)

    @property
    def loss_marks(self) -> frozenset[str]:
        """What its config says of its loss."""
        is_mean = self._family in _AVERAGING
        return frozenset([AVERAGES] * is_mean + [OWN_TERM] * self._has_router_loss)

    @property
    def _has_router_loss(self) -> bool:
        return bool(getattr(self._text, "output_router_logits", False))

    @property
    def _takes_masks(self) -> bool:
        return self._attention in ("None", "eager", "sdpa", "flex_attention")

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

    def usual(self) -> Options:
        """The options that every layout has."""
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
            "longest_sequence": self._max_positions if self._rope_type in _SWITCHING else None,
            # Transformers passes every keyword on to its loss function, whose own are so named.
            "aside_columns": ("source", "target") if self._family else (),
        }

    @property
    def _rope_type(self) -> str | None:
        return (getattr(self._text, "rope_parameters", None) or {}).get("rope_type")

    @property
    def _max_positions(self) -> int | None:
        """From this position on, the model fails or changes the rotation of all positions."""
        config = self._text
        if self._rope_type == "longrope":
            original = config.rope_parameters.get("original_max_position_embeddings")
            return original or config.max_position_embeddings
        most = getattr(config, "max_position_embeddings", None)
        return most if isinstance(most, int) and most > 0 else None

    def unpacked(self) -> Options:
        """The layout that is safe with any model."""
        vision = self._vision() if self._has_three_axes else {}
        taken = {} if self._inner is None else inspect.signature(self._inner.forward).parameters
        is_needed = POSITION_IDS in taken and taken[POSITION_IDS].default is inspect.Parameter.empty
        return {
            "unpack": True,
            "causal": not self._is_encoder,
            "with_positions": is_needed,
        } | vision

    def _decoder(self) -> Options:
        """A router's loss would count the padding of rows, and a flattened batch has none."""
        return {"flatten": self._is_flash or self._has_router_loss}

    def _vision(self) -> Options:
        return {"mrope": copy.deepcopy(self._config)}

    def _encoder(self) -> Options:
        return {"causal": False, "mask_form": self._mask_form(causal=False)}

    def _sharing(self) -> Options:
        """What packs with shared prefixes need. Other kernels than these take no mask."""
        layers = set(reaches_of(self._config, True)) - {"full_attention", "sliding_attention"}
        is_able = self._takes_masks and self._family is not None and not layers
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
