"""Times each feature through each interface, on a small and a large input.

python -m benchmarks.features
"""

import asyncio
import json
import os
import subprocess
import tempfile
import time
from pathlib import Path

import mcp
import pandas
import typesafe_sdk

import levsgl
import levsgl_programs as programs
from benchmarks.common import SHARED_DIRECTORY, SMALL_MODEL, time_call
from levsgl.workflows.benchmark import add_random_prefix
from levsgl_programs.extract import MONEY
from tests.support.data import NOUL, QUESTIONS, STATE, build_nouls, write_json_lines
from tests.support.servers import VENV_BIN_DIRECTORY, start_levsgl

LICENCE_TEXT = (SHARED_DIRECTORY / "data/documents/gpl-3.0.txt").read_text()
LICENCE_LINES = [line.strip() for line in LICENCE_TEXT.splitlines() if len(line) > 60]
SAMPLE_WORDS = sorted(
    {word for word in LICENCE_TEXT.lower().split() if word.isalpha() and len(word) > 3}
)


def measure_interfaces(decider, temporary_directory):
    with start_levsgl("--model", SMALL_MODEL) as server:
        client = typesafe_sdk.TypeSafeClient(
            base_url=server.wait_until_ready().url, api_key="none", timeout=600
        )
        for size_label, state, questions in (
            ("small", STATE, QUESTIONS),
            ("large", LICENCE_TEXT[:9000], build_nouls(50)),
        ):
            python_seconds, http_seconds = (
                min(
                    time_call(interface.system_one, add_random_prefix(state), questions)[0]
                    for _ in range(2)
                )
                for interface in (decider, client)
            )
            (temporary_directory / "request.json").write_text(
                json.dumps({"state": state, "questions": questions})
            )
            cli_seconds = time_command("ask", temporary_directory / "request.json")
            mcp_seconds = asyncio.run(time_mcp_call(state, questions))
            print(
                f"{size_label} request: Python {python_seconds:.2f} s, HTTP {http_seconds:.2f} s, "
                f"MCP {mcp_seconds:.2f} s, CLI {cli_seconds:.1f} s"
            )


async def time_mcp_call(state, questions):
    server = mcp.StdioServerParameters(
        command=str(VENV_BIN_DIRECTORY / "levsgl"),
        args=["mcp", "--model", SMALL_MODEL],
        env=dict(os.environ),
    )
    durations = []
    async with mcp.Client(server) as client:
        for _ in range(2):
            arguments = {"state": add_random_prefix(state), "questions": questions}
            start_time = time.perf_counter()
            assert not (await client.call_tool("ask", arguments)).is_error
            durations.append(time.perf_counter() - start_time)
    return min(durations)


def measure_row_throughput(decider, temporary_directory):
    states = LICENCE_LINES[:200]
    loop_seconds, _ = time_call(
        list, (decider.partitioned("loop").system_one(state, build_nouls(1)) for state in states)
    )
    map_seconds, _ = time_call(list, decider.partitioned("map").map(states, build_nouls(1)))
    frame = pandas.DataFrame({"text": states})
    frame_seconds, _ = time_call(
        levsgl.label_rows, decider.partitioned("frame"), frame, build_nouls(1), column="text"
    )
    (temporary_directory / "q.json").write_text(json.dumps(build_nouls(1)))
    input_path = write_json_lines(temporary_directory / "rows.jsonl", states)
    batch_seconds = time_command(
        "batch",
        input_path,
        "--questions",
        temporary_directory / "q.json",
        "--out",
        temporary_directory / "out.csv",
    )
    print(
        f"200 rows: loop {loop_seconds:.1f} s, map {map_seconds:.1f} s, "
        f"label_rows {frame_seconds:.1f} s, "
        f"CLI with start-up {batch_seconds:.1f} s"
    )


def measure_programs(decider):
    input_builders = {
        programs.route: lambda count: dict.fromkeys(SAMPLE_WORDS[:count]),
        programs.guard: lambda count: {
            word: f"Does it mention {word}?" for word in SAMPLE_WORDS[:count]
        },
        programs.rerank: lambda count: LICENCE_LINES[:count],
        programs.taxonomy: lambda count: dict.fromkeys(
            SAMPLE_WORDS[:count], SAMPLE_WORDS[count : 2 * count]
        ),
        programs.pick: lambda count: SAMPLE_WORDS[: 5 * count],
        programs.extract: lambda count: {
            word: (f"What does {word} cost?", MONEY) for word in SAMPLE_WORDS[:count]
        },
        programs.verify: lambda count: LICENCE_LINES[:count],
        programs.tool: lambda count: {
            word: programs.Tool(word, {"mode": SAMPLE_WORDS[:5]}) for word in SAMPLE_WORDS[:count]
        },
    }
    for program, build_input in input_builders.items():
        runs = [
            time_call(
                decider.run, program, add_random_prefix("It costs $5, or $7."), build_input(count)
            )
            for count in (4, 100)
        ]
        print(
            program.func.__name__,
            *(
                f"{seconds:.2f} s ({run.trace.seconds / seconds:.0%} engine)"
                for seconds, run in runs
            ),
            sep=" | ",
        )


def measure_document_programs(decider):
    for character_count in (400, 4000):
        text = LICENCE_TEXT[5000 : 5000 + character_count]
        for program, questions in (
            (programs.scan_document, NOUL),
            (programs.explain_answer, NOUL["q"]),
        ):
            seconds, _ = time_call(decider.run, program, add_random_prefix(text), questions)
            print(f"{program.func.__name__}, {character_count} characters: {seconds:.2f} s")


def time_command(*arguments):
    return time_call(
        subprocess.run,
        [VENV_BIN_DIRECTORY / "levsgl", *arguments, "--model", SMALL_MODEL],
        capture_output=True,
        check=True,
    )[0]


if __name__ == "__main__":
    with (
        levsgl.load(SMALL_MODEL, calibration=False) as decider,
        tempfile.TemporaryDirectory() as directory,
    ):
        measure_interfaces(decider, Path(directory))
        measure_row_throughput(decider, Path(directory))
        measure_programs(decider)
        measure_document_programs(decider)
