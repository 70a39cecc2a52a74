import json

import pytest

import levsgl
from levsgl.prompt.format import load_format
from tests.support.data import NOUL, QUESTIONS, STATE
from tests.support.scripted import build_scripted_decider


def test_format_file_reproduces_llm2jev_token_ids(chat_template, tmp_path):
    from llm2jev import prompt

    options_template = (
        "{% for o in options %}\n{{ o.code }}. {% if type == 'noul' %}"
        "{% set word = 'yes' if o.name == 'true' else 'no' %}"
        "{{ word | title }}: {{ o.description or word }}"
        "{% else %}{{ o.name }}"
        "{% if o.description %}: {{ o.description }}{% endif %}{% endif %}{% endfor %}"
    )
    answer_format = {"codes": "letters", "answer": prompt.ANSWER, "space": True}
    format_fields = {
        "name": "llm2jev",
        "layout": "two_turns",
        "state": "{{ state | text }}",
        "question": prompt.INSTRUCTION
        + "\n\nQuestion: {{ instructions }}\nOptions:"
        + options_template,
        **dict.fromkeys(("noul", "choice", "score"), answer_format),
    }
    (tmp_path / "format.json").write_text(json.dumps(format_fields))
    decider = build_scripted_decider(chat_template, prompt_format=tmp_path / "format.json")
    for state in (STATE, {"subject": "Refund", "count": 2}):
        decider.system_one(state, QUESTIONS)
        _, expected_prompts, _ = prompt.render(chat_template.tokenizer, state, QUESTIONS, "ABC")
        for row, (text, keys) in zip(
            decider.engine.batches[-1], expected_prompts.values(), strict=True
        ):
            assert [*row.prefix, *row.suffix] == chat_template.tokenizer.encode(
                text, add_special_tokens=False
            )
            assert (
                list(row.label_token_ids)
                == prompt.find_labels(chat_template.tokenizer, text, 3)[1][: len(keys)]
            )


def test_invalid_or_unsafe_format_raises_model_error(chat_template, tmp_path):
    with pytest.raises(levsgl.ModelError, match="one of apus, decider"):
        load_format("nonesuch")
    (tmp_path / "bad.toml").write_text('name = "x"\nstate = "{{"\nquestion = ""')
    with pytest.raises(levsgl.ModelError, match="state"):
        load_format(tmp_path / "bad.toml")
    unsafe_format = levsgl.PromptFormat(
        name="x", state="{{ state.__class__.__mro__ }}", question="?"
    )
    with pytest.raises(levsgl.ModelError, match="unsafe"):
        build_scripted_decider(chat_template, prompt_format=unsafe_format).system_one("x", NOUL)
