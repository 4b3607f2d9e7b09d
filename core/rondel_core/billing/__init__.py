"""What a call costs, and whether a budget can pay for it."""
