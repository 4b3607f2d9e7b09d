"""Rondel for remote callers: the HTTP API, the web page and MCP."""
