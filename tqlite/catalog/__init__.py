"""All SQL: keys, tags, extents and what is known about segments, in one SQLite file."""
