"""The `tqlite` command, a user of the library's public names. Only `.pt` files load torch."""
