"""Code that every package uses: errors, parsing of text, serialization and RPC."""
