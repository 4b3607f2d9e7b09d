"""From a flow, or from a run to fork, to a new run in the store."""
