"""Other authors' decision checkpoints, against their own code where it can be installed."""

import json
import random
import shutil

import pytest
import torch
from safetensors.torch import save_file

import levsgl
from levsgl.defaults import CPU_MODEL
from levsgl.models.checkpoint import open_checkpoint
from levsgl.prompt.filters import format_as_outline
from tests.support.data import NOUL, QUESTIONS, STATE, generate_prose
from tests.support.models import build_tiny_model
from tests.support.scripted import build_scripted_decider

VARIED_QUESTIONS = QUESTIONS | {
    "described": {"type": "noul", "criteria": {"true": "It is late.", "false": "It is on time."}},
    "none": {
        "type": "choice",
        "instructions": {"task": "Pick one."},
        "criteria": {"a.": {"example": "x"}, "None of the above": None},
    },
    "wide": {
        "type": "choice",
        "instructions": "Which?",
        "criteria": {f"item {i}.": None for i in range(40)},
    },
    "numbered": {"type": "score", "instructions": "How bad?", "criteria": ["1: mild", "2: bad."]},
}
STATES = [STATE, {"rows": [{"id": i} for i in range(8)], "tags": list("abcdefgh"), "note": "a\nb"}]
DECIDER_CONFIGS = [
    {"temperature_by_type": {"choice": 1.5, "noul": 2.0}, "temperature": 0.7},
    {"layout": "chat", "neutralize_none": False, "temperature_by_options": {"a": 3, "b": -1}},
    {"isolated_levels": True, "temperature_by_type": {"score": 2.5}},
    {"isolated_levels": True, "temperature_by_options": {"a": -1, "b": 1, "min": 0.5}},
]


@pytest.fixture
def create_checkpoint(tiny_model_directory, tmp_path):
    def copy_model(files):
        directory = shutil.copytree(tiny_model_directory(), tmp_path / "model")
        for name, content in files.items():
            (directory / name).write_text(json.dumps(content))
        return directory

    return copy_model


def record_prompts(directory, tokenizer_name, state, questions):
    checkpoint = open_checkpoint(str(directory))
    builder = checkpoint.create_prompt_builder(checkpoint.settings.format, tokenizer_name)
    decider = build_scripted_decider(builder.chat_template, prompt_format=builder.format)
    decider.system_one(state, questions)
    return builder.chat_template.tokenizer, decider.engine.batches[0]


@pytest.mark.parametrize("config", DECIDER_CONFIGS)
def test_decider_answers_match_decider_ai(create_checkpoint, config):
    from decider.infer import Decider

    directory = create_checkpoint({"decider_config.json": config})
    reference = Decider(str(directory), device="cpu")
    with levsgl.load(directory, device="cpu") as decider:
        for state in STATES:
            answers = decider.system_one(state, VARIED_QUESTIONS).model_dump(mode="json")["answers"]
            for name, expected in reference.system_one(state, VARIED_QUESTIONS)["answers"].items():
                key = "noul" if expected["type"] == "noul" else "probabilities"
                assert answers[name][key] == pytest.approx(expected[key], abs=1e-3), name
                assert answers[name]["x_calibration"] == "general"


@pytest.mark.parametrize("layout", ["plain", "chat"])
def test_decider_token_ids_match_where_tokens_merge_across_lines(create_checkpoint, layout):
    from decider import infer, prompt, systemone

    directory = create_checkpoint({"decider_config.json": {"layout": layout}})
    tokenizer, rows = record_prompts(directory, CPU_MODEL, STATE, VARIED_QUESTIONS)
    chat = prompt.chat_for(tokenizer, {"layout": layout})
    for row, question in zip(rows, VARIED_QUESTIONS.values(), strict=True):
        fields = systemone.render_question(question)
        options, _ = infer.neutralize_options(fields["options"])
        example = infer.Example(STATE, [infer.Q(fields["question"], options)])
        expected = prompt.build(example, tokenizer, infer._NoShuffle(), 255, chat=chat)["ids"]
        actual = [*row.prefix, *row.suffix]
        # The template's header holds a date, which levsgl fixes.
        start = len(chat.head) - 3 if chat else 0
        assert actual[start:] == expected[start:]
        assert sorted(row.label_token_ids) == sorted(prompt.letter_ids(tokenizer)[: len(options)])


def test_adapter_inherits_the_format_or_the_refusal_of_its_base(create_checkpoint, tmp_path):
    base_directory = create_checkpoint({"decider_config.json": {}})
    adapter_config = {"base_model_name_or_path": str(base_directory)}
    (tmp_path / "adapter_config.json").write_text(json.dumps(adapter_config))
    assert open_checkpoint(str(tmp_path)).settings.format.name == "decider"
    (base_directory / "head.pt").touch()
    with pytest.raises(levsgl.ModelError, match="Kev"):
        open_checkpoint(str(tmp_path))


def test_knowline_token_ids_match_llm2jev(create_checkpoint):
    from llm2jev import prompt

    directory = create_checkpoint({"knowline_server.py": ""})
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    for state in (*STATES, chat, {"messages": chat}):
        tokenizer, rows = record_prompts(directory, None, state, VARIED_QUESTIONS)
        labels, label_ids = prompt.find_labels(tokenizer, "Answer:", 40)
        _, expected, _ = prompt.render(tokenizer, state, VARIED_QUESTIONS, labels)
        for row, (text, keys) in zip(rows, expected.values(), strict=True):
            assert [*row.prefix, *row.suffix] == tokenizer.encode(text, add_special_tokens=False)
            assert list(row.label_token_ids) == label_ids[: len(keys)]


def test_outline_matches_llm2jev_on_random_json():
    from llm2jev.prompt import render_value

    def generate_value(depth):
        kind, length = generator.randrange(3 if depth else 1), generator.randrange(3)
        if kind == 0:
            return generator.choice(["", " a ", "a\nb\n", "a\r\nb", "\n", 1.5, None, True])
        items = [generate_value(depth - 1) for _ in range(length)]
        return items if kind == 1 else {f"key {i}": item for i, item in enumerate(items)}

    generator = random.Random(0)
    for value in (generate_value(3) for _ in range(500)):
        assert format_as_outline(value) == render_value(value), value


def test_knowline_repeats_short_prompts_and_applies_its_temperatures(create_checkpoint):
    files = {"knowline_server.py": "", "knowline_layout.py": "", "temperatures.json": {"noul": 0.5}}
    with levsgl.load(create_checkpoint(files), device="cpu") as decider:
        short, long = (decider.system_one(x, NOUL) for x in ("Help!", generate_prose(3000)))
    [branch] = short.trace.branches
    _, state, question, repeated_state, repeated_question, answer = short.trace.prompt(
        branch
    ).split("<|im_start|>")[1:]
    assert state == "user\nHelp!<|im_end|>\n"
    assert repeated_state == "user\nRead the same input again before answering:\nHelp!<|im_end|>\n"
    assert (repeated_question, answer) == (question, "assistant\nAnswer:")
    assert long.trace.prompt(long.trace.branches[0]).count("Is it urgent?") == 1
    yes, no = (probability**2 for probability in branch.raw)
    assert short.answers["q"].noul == pytest.approx(yes / (yes + no))


def test_pplx_decider_uses_its_readout_codes_and_temperature(chat_template, tmp_path):
    backbone, tokenizer = build_tiny_model("qwen3.5-multimodal").model, chat_template.tokenizer
    codes, readout = list("ABCD"), torch.randn(4, 32)
    config = {"format_version": 1, "codes": codes, "temperature": 2.0}
    config["token_ids"] = tokenizer.convert_tokens_to_ids(codes)
    backbone.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    save_file({"weight": readout}, tmp_path / "readout.safetensors")
    (tmp_path / "decision_config.json").write_text(json.dumps(config))
    with levsgl.load(tmp_path, device="cpu") as decider:
        assert "cache of" in decider.engine.description
        result = decider.system_one({"text": "Help!"}, NOUL)
    [branch] = result.trace.branches
    assert result.trace.prompt(branch).endswith(
        'Reply with only the selected option code.<|im_end|>\n<|im_start|>user\nState:\n{"text": '
        '"Help!"}\n\nQuestion:\nIs it urgent?\n\nOptions:\nA: No / false\nB: Yes / true\n\n'
        "Return only the letter code of the best option.<|im_end|>\n<|im_start|>assistant\n"
    )
    output = backbone.language_model(torch.tensor([[*branch.prefix, *branch.suffix]]))
    expected = (readout[:2] @ output.last_hidden_state[0, -1] / 2).softmax(0)[1].item()
    assert result.answers["q"].noul == pytest.approx(expected, abs=1e-3)
    with pytest.raises(levsgl.ModelError, match=r"token ids of readout\.safetensors"):
        levsgl.load(tmp_path, prompt_format="default")


@pytest.mark.parametrize(
    ("file_name", "content", "expected_message"),
    [
        ("head.pt", "", "head.pt marks a Kev"),
        ("joint_head_config.json", {}, "joint_head_config.json marks a Clef"),
        ("decision.json", {}, "decision.json marks a Nemotron"),
        ("decision_config.json", {}, "decision_config.json, format_version is missing"),
        (
            "decision_config.json",
            {"format_version": 1, "attention_mode": "noncausal_full_attention"},
            "attention_mode is 'noncausal_full_attention'",
        ),
        ("decider_config.json", {"layout": "grid"}, "decider_config.json, layout is 'grid'"),
        ("decider_config.json", {"temperature": 0}, "temperature is 0"),
    ],
)
def test_unsupported_decision_checkpoint_is_refused_by_name(
    create_checkpoint, file_name, content, expected_message
):
    with pytest.raises(levsgl.ModelError, match=expected_message):
        levsgl.load(create_checkpoint({file_name: content}))
