"""How processes that share a store learn of each other."""
