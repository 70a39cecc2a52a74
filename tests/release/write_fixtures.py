"""Writes `fixtures/` with the code of levsgl 0.1.0. The imports name that release's modules.

RELEASE=$(mktemp -d) && git archive 6adb243 | tar -x -C "$RELEASE"
PYTHONPATH="$RELEASE" python tests/release/write_fixtures.py
"""

import json
import os
import random
import re
import shutil
import string
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import torch
import transformers
from levsgl.tables.journal import Journal
from levsgl.training.recipe import Recipe
from levsgl.training.train import train
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

import levsgl
from levsgl.cli.main import main
from levsgl.training.examples import Batches

QUESTIONS = {
    "colour": {
        "type": "choice",
        "instructions": "Which colour?",
        "criteria": {"red": None, "blue": None},
    }
}
CHAT_TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
PROMPT_FORMAT = """\
name = "brief"
system = "Answer briefly."
state = "{{ state | text }}\\n"
question = "{{ instructions }}{% for o in options %} {{ o.code }}={{ o.name }}{% endfor %}"

[choice]
answer = "Answer:"
space = true
"""


def write_model(directory):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    words = [*string.ascii_uppercase, "Yes", "No", "red", "blue", "Red", "Blue", "Answer", "item"]
    trainer = trainers.BpeTrainer(
        special_tokens=["<|start|>", "<|end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([f"{word} {word}" for word in words], trainer)
    transformers.TokenizersBackend(
        tokenizer_object=tokenizer, chat_template=CHAT_TEMPLATE
    ).save_pretrained(directory)
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=tokenizer.get_vocab_size(),
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=2,
        num_attention_heads=2,
        initializer_range=0.3,
        tie_word_embeddings=True,
    )
    transformers.LlamaForCausalLM(config).save_pretrained(directory)


def write_inputs():
    colours = random.Random(0).choices(["red", "blue"], k=40)
    rows = (f"item {index} {colour},{colour}\n" for index, colour in enumerate(colours))
    Path("rows.csv").write_text("text,colour\n" + "".join(rows))
    Path("questions.json").write_text(json.dumps(QUESTIONS) + "\n")
    Path("format.toml").write_text(PROMPT_FORMAT)


def interrupt_after(owner, method_name, call_count):
    """Return a patch under which the method raises `InterruptedError` after `call_count` calls."""
    method, remaining_calls = getattr(owner, method_name), iter(range(call_count))

    def call_or_interrupt(*args, **kwargs):
        if next(remaining_calls, None) is None:
            raise InterruptedError
        return method(*args, **kwargs)

    return patch.object(owner, method_name, call_or_interrupt)


def write_training_runs(items):
    """Write a finished and an interrupted run, and return the losses of the first."""
    recipe = Recipe(max_steps=6, rank=2, batch_size=4, learning_rate=0.02)
    with patch("levsgl.training.trainer.has_fast_bfloat16", lambda: False):
        losses = train(items, "adapter", recipe, model="model", device="cpu").losses
        with (
            patch("levsgl.training.trainer._SECONDS_BETWEEN_SAVES", 0),
            interrupt_after(Batches, "at", 3),
            suppress(InterruptedError),
        ):
            train(items, "interrupted", recipe, model="model", device="cpu")
    for name in ("training.pt", "README.md"):
        Path("adapter", name).unlink()
    # The tests run in a copy of this directory, so the base's path must be relative.
    config_path = Path("adapter/adapter_config.json")
    config_path.write_text(config_path.read_text().replace(f"{Path.cwd()}/", ""))
    return losses


def write_command_outputs():
    options = ["rows.csv", "--questions=questions.json", "--column=text", "--model=model"]
    options += ["--device=cpu", "--format=format.toml"]
    assert main(["calibrate", *options, "--certify", "--out=profile.json"]) == 0
    options.append("--calibration=profile.json")
    assert main(["eval", *options, "--save=run.jsonl"]) == 0
    assert main(["batch", *options, "--out=finished.csv"]) == 0
    Path("finished.csv.resume").unlink()
    with (
        patch("levsgl.tables.journal._SECONDS_BETWEEN_COMMITS", 0),
        interrupt_after(Journal, "write", 1 + 25),
    ):
        assert main(["batch", *options, "--out=interrupted.csv"]) == 1


def write_expected_results(items, losses):
    question = {"colour": QUESTIONS["colour"] | {"x_coverage": 0.8}}
    expected = {"losses": losses}
    with levsgl.load(
        "model", calibration="profile.json", prompt_format="format.toml", device="cpu"
    ) as decider:
        expected["answer"] = decider.system_one("item red", question).answers["colour"].model_dump()
        expected["metrics"] = levsgl.evaluate(decider, items).macro
    with levsgl.load("adapter", device="cpu") as decider:
        for effort in ("low", "high"):
            result = decider.system_one("item red", QUESTIONS, effort=effort)
            expected[effort] = result.probabilities["colour"]
    Path("expected.json").write_text(json.dumps(expected, indent=1) + "\n")


def write_manual_code_blocks():
    root = Path(levsgl.__file__).parents[1]
    code_blocks = {
        page.name: re.findall(r"```(python|bash|toml)\n(.*?)```", page.read_text(), re.DOTALL)
        for page in [root / "README.md", *sorted(root.glob("docs/*.md"))]
    }
    Path("manual.json").write_text(json.dumps(code_blocks, indent=1) + "\n")


if __name__ == "__main__":
    fixture_directory = Path(__file__).resolve().with_name("fixtures")
    shutil.rmtree(fixture_directory, ignore_errors=True)
    fixture_directory.mkdir()
    os.chdir(fixture_directory)
    write_model("model")
    write_inputs()
    items = levsgl.read_tasks("rows.csv", questions="questions.json", column="text")
    losses = write_training_runs(items)
    with patch("levsgl.evaluation.runs.CACHE", Path("cache")):
        write_command_outputs()
    write_expected_results(items, losses)
    write_manual_code_blocks()
