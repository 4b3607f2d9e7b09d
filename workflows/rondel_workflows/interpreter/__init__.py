"""What all kinds of step share."""
