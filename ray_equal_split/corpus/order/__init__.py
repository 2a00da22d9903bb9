"""From an index and a mixture to the pieces of each chunk. Pure, and part of the stored format."""
