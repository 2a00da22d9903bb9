"""The names of the columns that tokenizing, packing and collating agree on."""

LABELS = "labels"
ATTENTION_MASK = "attention_mask"
POSITION_IDS = "position_ids"
PART_LENGTHS = "part_lengths"  # Of a row that holds a group of sequences.
LOSS_MASKS = ("assistant_masks", "completion_mask", "loss_mask")  # 0 where a token is not scored.
# These say so too, but `pack` shares no prefix by them, since that would change its packs.
SCORE_MASKS = (*LOSS_MASKS, "response_mask")

# What `pack` adds. docs/packing.md has the format.
SEQ_LENGTHS = "seq_lengths"
SEQ_ALIGN = "seq_align"
GROUP_SIZES = "group_sizes"
SEQ_SHARED = "seq_shared"

SHIFT_LABELS = "shift_labels"  # In a batch: at each position, the label of the next one.
MARKS_REPEATS = b"ray_equal_split.marks_repeats"  # In the metadata of a split's `padding_column`.

IGNORED = -100  # The label of a token that is not scored.
PROVENANCE = ("source", "source_file", "source_row")
