"""Checking what a flow means, and making the skeleton that the workflow walks."""
