"""Revising a forecast from news: the interface of a slow path, and the one that reads. No torch."""
