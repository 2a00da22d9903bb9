"""What several parts of the package share. Nothing here imports one of those parts."""
