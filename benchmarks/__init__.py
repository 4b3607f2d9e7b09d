"""`python3 dev.py bench`. What they measured is in docs/measurements.md."""
