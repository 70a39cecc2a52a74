"""Runs in `.peers/`: reads one JSON request per line, and prints its duration in seconds."""

import json
import sys

from benchmarks.common import SMALL_MODEL, time_call


def load_llm2jev():
    from llm2jev.backends import HF
    from llm2jev.engine import LLM2Jev

    backend = HF(SMALL_MODEL, device="cpu", dtype="float32")
    return {"llm2jev": LLM2Jev(backend.tok, backend)}


def load_decider_ai():
    from decider.infer import Decider

    decider = Decider(SMALL_MODEL, device="cpu")
    return {
        "decider-ai": decider.system_one,
        # Questions attend to each other in this mode, so its answers differ.
        "decider-ai packed": lambda state, questions: decider.system_one(
            state, questions, independent=False
        ),
    }


def load_anyjev():
    from anyjev import Decider, Question
    from anyjev.backends.hf import HFBackend

    backend = HFBackend(SMALL_MODEL, device="cpu", dtype="float32")

    def convert_question(name, question):
        if question["type"] == "noul":
            return Question.noul(question["instructions"], name=name)
        if question["type"] == "score":
            return Question.score(question["instructions"], levels=question["criteria"], name=name)
        return Question.choice(question["instructions"], list(question["criteria"]), name=name)

    def build_runner(level):
        decider = Decider(backend, level=level)
        return lambda state, questions: decider.decide(
            state, [convert_question(*entry) for entry in questions.items()]
        )

    return {"anyjev": build_runner("L0"), "anyjev raw": build_runner("raw")}


if __name__ == "__main__":
    response_stream, sys.stdout = sys.stdout, sys.stderr
    runners = load_llm2jev() | load_decider_ai() | load_anyjev()
    for line in sys.stdin:
        name, state, questions = json.loads(line)
        print(time_call(runners[name], state, questions)[0], file=response_stream, flush=True)
