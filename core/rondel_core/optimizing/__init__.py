"""The rules of `optimize`, as pure functions."""
