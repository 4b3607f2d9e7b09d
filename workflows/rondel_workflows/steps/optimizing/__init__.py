"""The `optimize` step."""
