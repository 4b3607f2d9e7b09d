"""Changing runs that exist."""
