"""Tensors and objects to bytes and back: the lowest layer that uses torch."""
