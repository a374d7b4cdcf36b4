"""A dataset's names: scanning them once, sharing them, and keeping their history."""
