"""The names of the columns that tokenizing, packing and collating agree on."""

LABELS = "labels"
ATTENTION_MASK = "attention_mask"
POSITION_IDS = "position_ids"
PART_LENGTHS = "part_lengths"  # Of a row that holds a group of sequences.
# Per-token columns that are 0 where a token is not in the loss.
LOSS_MASKS = ("assistant_masks", "completion_mask", "loss_mask", "response_mask")
# The endings of other per-token columns that may say how much a token counts.
MASK_ENDINGS = ("_mask", "_masks")
WEIGHT_ENDINGS = ("_weight", "weights", "loss_scale")

# What `pack` adds. docs/packing.md has the format.
SEQ_LENGTHS = "seq_lengths"
SEQ_ALIGN = "seq_align"
GROUP_SIZES = "group_sizes"
SEQ_SHARED = "seq_shared"

# A column of ours that `pack` keeps up to date: the tokens of its document before each sequence.
SKIPPED = "__skipped__"

NUM_ITEMS = "num_items_in_batch"  # In a batch: what its summed loss is divided by.
SHIFT_LABELS = "shift_labels"  # In a batch: at each position, the label of the next one.
MARKS_REPEATS = b"ray_equal_split.marks_repeats"  # In the metadata of a split's `padding_column`.

IGNORED = -100  # The label of a token that is not scored.
PROVENANCE = ("source", "source_file", "source_row")
