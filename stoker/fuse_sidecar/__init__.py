"""The file system, the server that runs it, and the keeper that holds its mount."""

UNMOUNTED = 3
"""The exit status of a server whose mount is gone. After any other, even a SIGTERM's, it has to be replaced."""
