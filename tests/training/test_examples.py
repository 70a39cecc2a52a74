import random

import levsgl
from levsgl.prompt.builder import PromptBuilder
from levsgl.prompt.format import load_format
from levsgl.training.examples import BatchSampler
from tests.support.data import (
    QUESTIONS,
    write_json_lines,
)


def test_augmentation_permutes_targets_with_options(chat_template, batches):
    prompts = {name: set() for name in QUESTIONS}
    for example in (example for step in range(60) for example in batches.get_batch(step)):
        prompt = chat_template.prompt_tokenizer.decode(
            example.prompt.prefix + example.prompt.suffix
        )
        prompts[example.name].add(prompt)
        target_code = chat_template.prompt_tokenizer.decode(
            [example.prompt.label_token_ids[example.target.index(max(example.target))]]
        )
        assert (
            target_code
            == {
                "team": " Shipping",
                "mood": " C",
                "refund": " No" if "answer to this no" in prompt else " Yes",
            }[example.name]
        )
    assert {name: len(distinct_prompts) for name, distinct_prompts in prompts.items()} == {
        "team": 6,
        "refund": 2,
        "mood": 1,
    }


def test_augmentation_with_letter_codes_permutes_targets(chat_template, tmp_path):
    names = [f"option {i}" for i in range(9)]
    row = {
        "state": "x",
        "questions": {"q": {"type": "choice", "criteria": dict.fromkeys(names)}},
        "labels": {"q": names[3]},
    }
    [item] = levsgl.read_tasks(write_json_lines(tmp_path / "task.jsonl", [row]))
    batches = BatchSampler([item], PromptBuilder(chat_template, load_format("default")), 8192, 1, 0)
    for seed in range(40):
        example = batches.build_example(item, "q", random.Random(seed))
        code = chat_template.prompt_tokenizer.decode(
            [example.prompt.label_token_ids[example.target.index(1)]]
        ).strip()
        assert f"\n{code}. option 3" in chat_template.prompt_tokenizer.decode(example.prompt.suffix)
