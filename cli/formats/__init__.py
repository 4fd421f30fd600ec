"""The formats that `export` writes and `import` reads."""
