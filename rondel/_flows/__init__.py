"""Reading flow files into the flow model, and checking them before anything starts."""
