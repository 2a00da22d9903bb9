"""Packs as Arrow tables."""
