"""The ledger, and the totals that budgets are checked against."""
