"""Equal splits of a stream of blocks. docs/design.md explains how the parts fit together."""
