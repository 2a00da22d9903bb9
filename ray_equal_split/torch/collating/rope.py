"""Positions on three axes (time, height, width), as the Qwen vision models take them."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import torch

GRIDS = ("image_grid_thw", "video_grid_thw")  # For tokens of kind 1 and of kind 2.


class RopeIndex:
    """Asks the model's own code, since each family has its own rule. It needs no weights."""

    def __init__(self, config: Any) -> None:
        if not hasattr(config, "image_token_id"):
            raise TypeError(
                f"mrope takes the config of a Qwen vision model, not a {type(config).__name__}"
            )
        self._config = config

    def __reduce__(self) -> tuple[Any, ...]:
        return RopeIndex, (self._config,)

    @cached_property
    def _model(self) -> Any:
        from transformers import AutoModel

        with torch.device("meta"):
            model = AutoModel.from_config(self._config, attn_implementation="eager")
        if not hasattr(model, "get_rope_index"):
            raise ValueError(f"{type(model).__name__} has no 3-axis positions; leave out mrope=")
        return model

    def __call__(
        self, tokens: np.ndarray, lengths: np.ndarray, columns: Mapping[str, Any]
    ) -> np.ndarray:
        """The three positions of each token, from 0 in each sequence."""
        config = self._config
        kinds = (tokens == config.image_token_id) + 2 * (tokens == config.video_token_id)
        for kind, name in enumerate(GRIDS, 1):
            if (kinds == kind).any() and name not in columns:
                raise ValueError(
                    f"the positions of the placeholder tokens follow from {name!r}; add that "
                    "column to sequence_columns"
                )
        real = torch.arange(int(lengths.max())) < torch.from_numpy(lengths)[:, None]

        def padded(values: np.ndarray) -> torch.Tensor:
            return torch.zeros_like(real, dtype=torch.int64).masked_scatter(
                real, torch.tensor(values)
            )

        grids = {n: columns[n] for n in (*GRIDS, "second_per_grid_ts") if n in columns}
        positions, _ = self._model.get_rope_index(
            padded(tokens), mm_token_type_ids=padded(kinds), attention_mask=real, **grids
        )
        return positions[:, real].T.numpy()
