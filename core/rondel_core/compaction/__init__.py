"""Fitting a long conversation into a model's context. The stored conversation always stays whole."""
