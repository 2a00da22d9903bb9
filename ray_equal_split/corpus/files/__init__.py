"""From paths and URLs to the files of a source, and their bytes."""
