"""The official MCP client, on a served instance."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor

import httpx2
from mcp import Client
from mcp.client.streamable_http import streamable_http_client


class Mcp:
    def __init__(self, url, token, **options):
        self._url, self._token, self._options = f"{url}/mcp", token, options

    def _with_client(self, action):
        async def run():
            headers = {"Authorization": f"Bearer {self._token}"}
            async with (
                httpx2.AsyncClient(headers=headers, timeout=120, trust_env=False) as http,
                Client(streamable_http_client(self._url, http_client=http), **self._options) as client,
            ):
                return await action(client)

        with ThreadPoolExecutor(1) as pool:  # Playwright may have a loop running in this thread
            return pool.submit(lambda: asyncio.run(run())).result()

    def tools(self):
        return self._with_client(lambda client: client.list_tools()).tools

    def result(self, tool, /, **arguments):
        return self._with_client(lambda client: client.call_tool(tool, arguments))

    def call(self, tool, /, **arguments):
        result = self.result(tool, **arguments)
        assert not result.is_error, result.content[0].text
        return json.loads(result.content[0].text)

    def refusal(self, tool, /, **arguments):
        result = self.result(tool, **arguments)
        assert result.is_error, result.content[0].text
        return result.content[0].text

    def waited(self, kind, reply):
        while reply["state"] in ("queued", "running", "rehearsing"):
            reply = self.call("get_status", kind=kind, id=reply[f"{kind}_id"])
        return reply
