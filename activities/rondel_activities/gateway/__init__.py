"""The gateway, through which users' own code calls a model: on the bill, within the budget, and replayed."""
