"""Load-tests a levsgl server on loopback, recording answer mismatches, statuses and RSS.

python -m benchmarks.load PORT PID [KEY]
"""

import asyncio
import random
import sys
from collections import Counter
from dataclasses import dataclass, field

import aiohttp
import psutil

from tests.support.data import SAMPLE_WORDS

STATE_COUNT = 300


@dataclass
class LoadResult:
    statuses: Counter = field(default_factory=Counter)
    mismatch_count: int = 0
    memory_mib: list[int] = field(default_factory=list)


def build_request(index):
    state = " ".join(random.Random(index).choices(SAMPLE_WORDS, k=20 + index % 80))
    question = {"type": "noul", "instructions": f"Is the {SAMPLE_WORDS[index % 10]} named?"}
    return {"model": "jev-latest", "state": state, "questions": {f"q{index}": question}}


async def generate_load(url, api_key, pid, client_count, request_count, tolerance):
    result, request_indices = LoadResult(), iter(range(request_count))
    headers = {"Authorization": f"Bearer {api_key}"}
    async with aiohttp.ClientSession(
        url, headers=headers, timeout=aiohttp.ClientTimeout(300)
    ) as session:

        async def post_request(body):
            async with session.post("/v1/systemone", json=body) as response:
                return response.status, await response.json()

        async def run_client():
            for index in request_indices:
                state_index = index * 7 % STATE_COUNT
                result.statuses[
                    await run_request(index, build_request(state_index), expected[state_index])
                ] += 1
                if index % 100 == 0:
                    result.memory_mib.append(psutil.Process(pid).memory_info().rss >> 20)

        async def run_request(index, body, expected_answers):
            if index % 20 == 0:
                cancelled_request = asyncio.ensure_future(
                    post_request(body | {"state": f"{index} " * 400})
                )
                await asyncio.sleep(0.02)
                cancelled_request.cancel()
                return "cancelled"
            if index % 10 == 0:
                invalid_fields = ({"questions": {}}, {"model": "unknown"}, {"state": "1" * 9000})
                return (await post_request(body | invalid_fields[index % 3]))[0]
            status, response_body = await post_request(body)
            if status == 200:
                [(name, answer)] = response_body["answers"].items()
                result.mismatch_count += (
                    name not in expected_answers
                    or abs(answer["noul"] - expected_answers[name]["noul"]) > tolerance
                )
            return status

        expected = [
            (await post_request(build_request(state_index)))[1]["answers"]
            for state_index in range(STATE_COUNT)
        ]
        await asyncio.gather(*(run_client() for _ in range(client_count)))
    return result


def run_load(url, api_key, pid, client_count=64, request_count=2000, tolerance=1e-3):
    """Return a `LoadResult`. An answer must be within `tolerance` of its sequential baseline."""
    return asyncio.run(generate_load(url, api_key, pid, client_count, request_count, tolerance))


if __name__ == "__main__":
    port, pid, api_key = [*sys.argv[1:], "none"][:3]
    print(run_load(f"http://127.0.0.1:{int(port)}", api_key, int(pid)))
