"""A real MCP server on standard input and output."""

import anyio
from mcp.server import MCPServer
from mcp.server.mcpserver import Image
from mcp.server.mcpserver.exceptions import ToolError

server = MCPServer("hotel")


@server.tool()
def book(room: int) -> dict[str, int]:
    """Books a room."""
    if room == 13:
        raise ToolError("there is no such room")
    return {"booked": room}


@server.tool()
def photo() -> Image:
    return Image(data=b"\x89PNG", format="png")


@server.tool()
async def wait() -> str:
    await anyio.sleep_forever()


if __name__ == "__main__":
    server.run()
