"""Markets, their sessions, and when a series' bars fall."""
