"""The worker process, and the Temporal server that Rondel runs when it is given none."""
