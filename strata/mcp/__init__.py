"""The tools of a Model Context Protocol server, through the official `mcp` package."""

from strata.mcp._tools import ToolError, tools

__all__ = ["ToolError", "tools"]
