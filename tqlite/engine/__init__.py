"""Catalog and segments together: commits, recovery, space and shared disks. No torch."""
