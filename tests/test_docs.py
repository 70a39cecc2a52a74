"""Runs the manual's code blocks, with a tiny model in place of the default."""

import json
import re
import shlex

import pandas
import pytest
from system_one_adapter import SystemOneAdapterClient
from system_one_adapter.providers.base import ProviderResult

import levsgl
from levsgl.cli.main import build_parser, main
from levsgl_server.app import create_app
from tests.support.data import QUESTIONS, REPOSITORY_ROOT, STATE, write_json_lines
from tests.support.scripted import build_scripted_decider
from tests.support.servers import serve_app

PAGE_PATHS = [REPOSITORY_ROOT / "README.md", *sorted((REPOSITORY_ROOT / "docs").glob("*.md"))]
# Commands that start a server, or need another host or external data, are only parsed.
PARSE_ONLY_PATTERN = re.compile(r"serve|launch|--sglang|-endpoint|taught|LEVSGL_SHARED")


def fill_in_example_labels(path):
    labels = pandas.read_csv("examples/messages.csv", index_col="text")
    table = pandas.read_csv(path)
    table.assign(**{name: table["text"].map(labels[name]) for name in labels}).to_csv(
        path, index=False
    )


@pytest.mark.parametrize("page", PAGE_PATHS, ids=lambda page: page.name)
def test_code_blocks_run_and_links_resolve(
    page, tiny_decider, tiny_model_directory, chat_template, tmp_path, monkeypatch
):
    text, namespace = page.read_text(), {}
    for target in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / target).exists(), target
    monkeypatch.setattr("levsgl.loading.get_default_model", lambda _: tiny_model_directory())
    monkeypatch.setattr(
        "levsgl.workflows.train.get_default_training_model", lambda _: tiny_model_directory()
    )
    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples").symlink_to(REPOSITORY_ROOT / "examples")
    with serve_app(create_app(tiny_decider)) as url:
        for language, block in re.findall(r"```(\w+)\n(.*?)```", text, re.DOTALL):
            if language == "python":
                exec(block.replace("http://127.0.0.1:8000", url), namespace)
            elif language == "toml":
                (tmp_path / "format.toml").write_text(block)
                decider = build_scripted_decider(chat_template, prompt_format="format.toml")
                assert list(decider.system_one(STATE, QUESTIONS).answers) == list(QUESTIONS)
            for line in block.replace("\\\n", "").splitlines() if language == "bash" else ():
                if line.startswith("levsgl "):
                    arguments = shlex.split(line, comments=True)[1:]
                    assert build_parser().parse_args(arguments).command == arguments[0]
                    assert PARSE_ONLY_PATTERN.search(line) or main(arguments) == 0, line
                    if arguments[0] == "review":
                        fill_in_example_labels(arguments[arguments.index("--out") + 1])
    if "decider" in namespace:
        namespace["decider"].close()


def test_documented_task_row_converts_adapter_response_to_soft_labels(tmp_path):
    class ScriptedChatModel:
        model_name = "scripted"
        translate_error = staticmethod(lambda error: error)

        def request(self, messages, *, schema, structured):
            team = {"billing": 0.7, "technical": 0.2, "shipping": 0.1}
            answers = {"team": team, "refund": 0.9, "mood": {"0": 0.0, "1": 0.25, "2": 0.75}}
            return ProviderResult(json.dumps({"answers": answers}), 1, 1)

    namespace = {}
    exec(
        re.search(r"```python\n(.*?)```", (REPOSITORY_ROOT / "docs/effort.md").read_text(), re.S)[
            1
        ],
        namespace,
    )
    options = {"llm_answer_mode": "probabilities", "normalize_probabilities": True}
    with SystemOneAdapterClient(
        model=ScriptedChatModel(), structured_outputs=True, **options
    ) as client:
        row = namespace["task_row"](client, STATE, QUESTIONS)
    [item] = levsgl.read_tasks(write_json_lines(tmp_path / "taught.jsonl", [row]))
    assert item.targets == {
        "team": pytest.approx([0.7, 0.2, 0.1]),
        "refund": pytest.approx([0.9, 0.1]),
        "mood": pytest.approx([0, 0.25, 0.75]),
    }
