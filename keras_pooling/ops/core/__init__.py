"""What the rest of the package builds on: protocols, windows, primitives, dtypes, arguments."""
