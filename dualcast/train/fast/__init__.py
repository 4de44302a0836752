"""Training the fast path: its two stages, then its validation."""
