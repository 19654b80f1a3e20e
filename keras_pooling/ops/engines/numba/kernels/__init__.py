"""The loops that pool, and the records that they read."""
