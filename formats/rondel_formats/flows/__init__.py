"""Native flow files: loading, checking and writing them."""
