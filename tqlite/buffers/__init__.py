"""Preallocated buffers: a store's one mutable place."""
