"""Metering the model calls of a user's function, whichever library makes them."""
