"""The adapter for transformers. Nothing here imports transformers, which is optional and slow to load."""
