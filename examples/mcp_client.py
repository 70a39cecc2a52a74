"""A client session with `levsgl mcp`.

python examples/mcp_client.py [FLAGS OF levsgl mcp]
"""

import asyncio
import os
import sys
from pathlib import Path

from mcp import Client, StdioServerParameters


async def main() -> None:
    command = str(Path(sys.executable).with_name("levsgl"))
    server = StdioServerParameters(
        command=command, args=["mcp", *sys.argv[1:]], env=dict(os.environ)
    )
    async with Client(server) as client:
        print("Tools:", *(tool.name for tool in (await client.list_tools()).tools))
        question = {"type": "noul", "instructions": "Is this about money?"}
        arguments = {"state": "I was charged twice.", "questions": {"money": question}}
        result = await client.call_tool("ask", arguments)
        print(f"P(money) = {result.structured_content['money']['noul']:.2f}")


if __name__ == "__main__":
    asyncio.run(main())
