"""Where a worker's configuration comes from."""
