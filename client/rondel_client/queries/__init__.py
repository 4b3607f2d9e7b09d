"""Reading runs. It needs only the store."""
