"""How long to wait for a provider, and when to give up."""
