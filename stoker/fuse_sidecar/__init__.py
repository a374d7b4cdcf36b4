"""The file system, the server that runs it, and the keeper that holds its mount."""
