"""The tools that a model is offered, and the MCP servers that some of them are on."""
