"""Rondel for callers who are not at this machine's shell: the HTTP API, the web page and MCP."""
