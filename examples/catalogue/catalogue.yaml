# yaml-language-server: $schema=../flow.schema.json
# An agent works through a folder by an MCP server, however many files it holds.
# Add this to config.toml (`rondel doctor` shows where that is):
#
#   [mcp.files]
#   command = "npx"
#   args = ["-y", "@modelcontextprotocol/server-filesystem", "."]
#
# Then, in the folder `notes`:  rondel run ../catalogue.yaml
name: catalogue
budget: {usd: 1}
steps:
  - id: catalogue
    prompt: |
      List the current folder and read each file in it. Then write INDEX.md, with one line for each file:
      its name, and the decision that it records. Reply with the number of files.
    tools: [mcp:files/list_directory, mcp:files/read_text_file, mcp:files/write_file]
    approve_tools: [write_file]
    max_tool_rounds: 500
    compact: true
