"""Runs the code blocks of levsgl 0.1.0's manual, with a tiny model in place of the default."""

import json
import re
import shlex
from pathlib import Path

import pytest

import levsgl
from levsgl.cli.main import build_parser, main
from levsgl_server.app import create_app
from tests.support.data import QUESTIONS, REPOSITORY_ROOT, STATE
from tests.support.servers import serve_app

CODE_BLOCKS = json.loads((Path(__file__).with_name("fixtures") / "manual.json").read_text())
# These commands start a server, or need one or external data.
PARSE_ONLY_PATTERN = re.compile(r"serve|launch|--sglang|--endpoint|taught|LEVSGL_SHARED")


@pytest.mark.parametrize("page_name", [name for name, blocks in CODE_BLOCKS.items() if blocks])
def test_released_code_blocks_run_unchanged(
    page_name, tiny_decider, tiny_model_directory, tmp_path, monkeypatch
):
    for name in ("CPU_MODEL", "CPU_TRAINING_MODEL", "GPU_MODEL"):
        monkeypatch.setattr(f"levsgl.defaults.{name}", str(tiny_model_directory()))
    monkeypatch.chdir(tmp_path)
    Path("examples").symlink_to(REPOSITORY_ROOT / "examples")
    namespace = {}
    with serve_app(create_app(tiny_decider)) as url:
        for language, code in CODE_BLOCKS[page_name]:
            if language == "python":
                exec(code.replace("http://127.0.0.1:8000", url), namespace)
            elif language == "toml":
                Path("format.toml").write_text(code)
                with levsgl.load(prompt_format="format.toml") as decider:
                    assert decider.system_one(STATE, QUESTIONS).answers.keys() == QUESTIONS.keys()
            else:
                for command in re.findall(r"^levsgl (.*)", code.replace("\\\n", ""), re.MULTILINE):
                    arguments = shlex.split(command, comments=True)
                    build_parser().parse_args(arguments)
                    assert PARSE_ONLY_PATTERN.search(command) or main(arguments) == 0, command
    if "decider" in namespace:
        namespace["decider"].close()
