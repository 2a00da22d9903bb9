"""The actor behind a set of splits, and the epochs that it runs."""
