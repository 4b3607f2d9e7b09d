"""Metrics, traces and the health check."""
