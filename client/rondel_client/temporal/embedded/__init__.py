"""The Temporal server that Rondel runs when it is given none."""
