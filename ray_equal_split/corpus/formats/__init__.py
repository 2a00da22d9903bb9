"""One reader for each format: from a file to its pieces, and from a piece to a table."""
