"""Training from a store: datasets, their order, and the loader."""
