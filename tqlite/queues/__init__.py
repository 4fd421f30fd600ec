"""Handing samples to tasks, so that a consumer's death loses none."""
