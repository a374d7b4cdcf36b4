"""The worker: lists sources, and fills and evicts the cache."""
