import asyncio
import runpy
import subprocess
import sys

from mcp import Client

import levsgl
from levsgl.protocol.error_policy import ErrorPolicy
from levsgl.testing import FakeDecider
from levsgl_server.mcp_server import create_mcp_server
from levsgl_server.service import DecisionService
from levsgl_server.settings import ServerSettings
from tests.support.data import REPOSITORY_ROOT
from tests.support.routing import build_colour_decider, generate_colour_items


def test_agent_is_guarded_and_sees_only_the_routed_tool(tiny_decider):
    reply = runpy.run_path(REPOSITORY_ROOT / "examples/agent.py")["reply"]
    answers = {
        "check secret": lambda text: "password" in text,
        "severity": 0,
        "route": "track_parcel",
    }
    output = asyncio.run(reply(FakeDecider(answers), "Where is it?"))
    assert "Friday" in output and "refunded" not in output
    assert asyncio.run(reply(FakeDecider(answers), "My password is x")) == "Refused: secret."
    assert asyncio.run(reply(tiny_decider, "Where is it?"))


def test_mcp_client_example_gets_an_answer_over_stdio(tiny_model_directory):
    command = [
        sys.executable,
        REPOSITORY_ROOT / "examples/mcp_client.py",
        "--model",
        tiny_model_directory(),
    ]
    assert "Tools: ask\nP(money) = 0." in subprocess.check_output(command, text=True, timeout=300)


def test_mcp_has_a_tool_for_each_question_of_the_profile(chat_template):
    decider = build_colour_decider(chat_template)
    profile = levsgl.calibrate(decider, generate_colour_items(400), certify=0.5).profile
    service = DecisionService(
        decider.with_profile(profile), ServerSettings(policy=ErrorPolicy(0.1))
    )

    async def run_session():
        async with Client(create_mcp_server(service)) as client:
            assert [tool.name for tool in (await client.list_tools()).tools] == [
                "ask",
                "judge_colour",
            ]
            answer = (await client.call_tool("judge_colour", {"state": "blue"})).structured_content
            assert (answer["choice"], answer["x_abstain"]) == ("blue", False)
            failure = await client.call_tool("ask", {"state": "blue"})
            assert failure.is_error and "questions" in failure.content[0].text

    asyncio.run(run_session())
