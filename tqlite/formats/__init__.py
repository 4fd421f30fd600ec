"""The files that samples are exported to and imported from."""
