"""Reading what users write: flow files, dialects, files of items and settings."""
