"""The `tqlite` command. Nothing here loads torch, except writing a `.pt` file."""
