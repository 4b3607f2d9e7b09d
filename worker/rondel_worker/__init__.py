"""The processes that work on runs."""
