"""Files, mappings and locks. Nothing here knows about keys, fields or SQL."""
