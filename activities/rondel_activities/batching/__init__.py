"""Sending providers' batches, watching them, and collecting their answers."""
