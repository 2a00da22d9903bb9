"""From a source's files to its pieces and their sizes."""
