"""Attention over one block, on one device. Nothing here knows about ranks."""
