"""From a chunk's pieces to its shuffled, transformed and packed blocks. The tasks run this."""
