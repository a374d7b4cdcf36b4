"""The file tree of a dataset, and its snapshots."""
