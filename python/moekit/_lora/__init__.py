"""Adapters as parts of a model."""
