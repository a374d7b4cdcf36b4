"""Stoker beside the alternatives, one workload to a module."""
