"""From an example to its text, and to the ranges of that text which are in the loss."""
