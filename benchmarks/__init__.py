"""Stoker measured against its targets, each beside a peer in the same run: `python -m benchmarks --help`."""
