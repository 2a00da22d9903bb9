"""From text and its scored ranges to token ids and labels."""
