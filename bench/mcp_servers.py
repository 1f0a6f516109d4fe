"""The servers of bench/team.py: python mcp_servers.py PORT [UPSTREAM]"""

import sys

if len(sys.argv) == 2:
    from mcp.server.mcpserver import MCPServer

    server = MCPServer("shop", log_level="ERROR")

    @server.tool()
    async def lookup(order_id: str) -> str:
        """Say where an order is."""
        return f"Order {order_id} is on its way."

    server.run("streamable-http", port=int(sys.argv[1]))
else:
    from fastmcp.server import create_proxy

    create_proxy(sys.argv[2]).run(
        "http", port=int(sys.argv[1]), show_banner=False, log_level="ERROR"
    )
