"""Files of items for `for_each`."""
