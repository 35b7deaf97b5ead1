"""The adapter for transformers, which is optional and slow to load: only `quantizers` imports it."""
