"""The flow model, its languages and the messages between layers. Nothing here does I/O."""
