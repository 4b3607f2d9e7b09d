"""Speaking to providers over HTTP."""
