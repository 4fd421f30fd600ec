"""Batches to bytes and back: the only layer that needs torch to read or write."""
