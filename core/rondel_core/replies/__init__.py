"""Reading a model's text: its JSON, its reasoning and its markers."""
