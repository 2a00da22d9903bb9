"""From text, and the ranges of it that are in the loss, to token ids and labels."""
