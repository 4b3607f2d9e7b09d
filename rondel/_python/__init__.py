"""Flows and agent loops written in Python. They compile to the flow model, and the one interpreter runs them."""
