"""The MCP server, which gives an agent tools to find, point at and read things. docs/reference/mcp.md describes it.

A call goes server → tools → allowed_folders (the file) → the model → replies.
"""
