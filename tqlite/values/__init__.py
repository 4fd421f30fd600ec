"""How names, tags, filters and objects are checked and encoded. No I/O and no torch."""
