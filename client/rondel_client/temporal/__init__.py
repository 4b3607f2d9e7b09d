"""Reaching Temporal, and keeping it in step with the store."""
