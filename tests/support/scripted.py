"""An engine with scripted logprobs, for testing a program's logic without a model."""

import math
from concurrent.futures import Future

from levsgl.decider import Decider
from levsgl.engine.base import Engine, ScoringOutput
from levsgl.models.identity import ModelIdentity
from levsgl.prompt.builder import PromptBuilder
from levsgl.prompt.format import load_format


class ScriptedEngine(Engine):
    max_prompt_length = 8192
    description = "scripted"
    hidden_state_error = "a script has no hidden states"

    def __init__(self, chat_template, get_weight):
        self.decode, self.get_weight, self.batches = (
            chat_template.prompt_tokenizer.decode,
            get_weight,
            [],
        )

    def score(self, rows, scope):
        self.batches.append(rows)
        future = Future()
        future.set_result(
            ScoringOutput([self._compute_logprobs(row) for row in rows], [0] * len(rows))
        )
        return future

    def _compute_logprobs(self, row):
        question = (
            self.decode(row.prefix + row.suffix)
            .rpartition("Question: ")[2]
            .partition("<|im_end|>")[0]
        )
        weights = []
        for token_id in row.label_token_ids:
            code = self.decode([token_id]).strip()
            lines = [
                line
                for line in question.splitlines()[1:]
                if line.startswith((f"{code}. ", f"- {code}"))
            ]
            option = lines[0].partition(" ")[2].partition(":")[0] if lines else code
            option = option.partition(" (")[2].removesuffix(")") or option
            weights.append(self.get_weight(question.partition("\n")[0], option.lower()))
        return [math.log(weight / sum(weights)) for weight in weights]

    def close(self):
        pass


def build_scripted_decider(
    chat_template, get_weight=lambda question, option: 1, prompt_format="default"
):
    """`get_weight(question, option)` returns each option's unnormalized probability."""
    loaded_format = load_format(prompt_format)
    identity = ModelIdentity(model="scripted", format=loaded_format.identity)
    return Decider(
        ScriptedEngine(chat_template, get_weight),
        PromptBuilder(chat_template, loaded_format),
        identity,
    )
