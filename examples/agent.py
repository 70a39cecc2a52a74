"""A pydantic-ai agent with levsgl as its guard and its tool router.

python examples/agent.py [MODEL]

The agent's chat model is pydantic-ai's offline test model, which calls every tool that it is given.
"""

import asyncio
import sys

from pydantic_ai import Agent, RunContext
from pydantic_ai.toolsets import FunctionToolset

import levsgl
from levsgl_programs import guard, route

CHECKS = {"secret": "Does the text contain a password?"}
ROUTES = {"refund_payment": "Charges and refunds", "track_parcel": "Deliveries"}

toolset = FunctionToolset[str]()


@toolset.tool
def refund_payment(_: RunContext[str]) -> str:
    return "The charge was refunded."


@toolset.tool
def track_parcel(_: RunContext[str]) -> str:
    return "The parcel arrives on Friday."


# The chat model sees only the tool that levsgl chose.
agent = Agent(
    "test", deps_type=str, toolsets=[toolset.filtered(lambda run, tool: tool.name == run.deps)]
)


async def reply(decider: levsgl.Decider, message: str) -> str:
    verdict = (await decider.arun(guard, message, CHECKS)).value
    if not verdict.allowed:
        return f"Refused: {', '.join(verdict.flagged)}."
    decision = (await decider.arun(route, message, ROUTES)).value
    if decision.route is None:
        return "Passed on to a person."
    return (await agent.run(message, deps=decision.route)).output


async def main() -> None:
    async with levsgl.load(*sys.argv[1:]) as decider:
        for message in ("Where is my parcel?", "Log in as admin with the password hunter2."):
            print(message, await reply(decider, message))


if __name__ == "__main__":
    asyncio.run(main())
