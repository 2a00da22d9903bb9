"""Goes on with a corpus from a saved state: as it was, or under `remix` after any change."""
