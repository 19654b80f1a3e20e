"""Makes plans, runs them on threads, and lets compiled programs find them."""
