"""Fetching what has not been asked for yet."""
