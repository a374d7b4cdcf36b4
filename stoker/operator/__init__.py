"""Reconcilers, the webhook and the objects they render."""
