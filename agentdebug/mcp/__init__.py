"""The MCP server, through which a coding agent debugs a thread.

Each tool calls routes of the API, and so gets their roles, masking and audit. No tool approves, settles or reveals.
"""

from agentdebug.mcp import experiments as experiments
from agentdebug.mcp import reading as reading
from agentdebug.mcp import repairs as repairs
from agentdebug.mcp.server import server as server
