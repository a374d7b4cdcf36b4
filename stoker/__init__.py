"""Training data in object storage as a folder, served from a cache on the GPU nodes."""

__version__ = "0.1.0"
