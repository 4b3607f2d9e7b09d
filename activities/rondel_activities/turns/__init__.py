"""A model's turn, from its prompt to its ledger row."""
