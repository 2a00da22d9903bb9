"""Counts a source's tokens on a sample, for the weights."""
