"""The one error that ends a run with a line of explanation."""


class RunFailed(Exception):
    """The run could not start, or what it measured would not be true."""
