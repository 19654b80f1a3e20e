"""The ground that everything else stands on: protocols, windows, primitives, types, arguments."""
