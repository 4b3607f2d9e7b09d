"""Queries that read runs. They need only the store."""
