"""Training batches of randomly augmented questions, with the token ids that serving uses."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from levsgl.data.tasks import TaskItem
from levsgl.engine.base import ScoringPrompt
from levsgl.errors import DataError, RequestError
from levsgl.evaluation.variations import negate_question, reorder_options
from levsgl.program.encoder import PromptEncoder
from levsgl.prompt.builder import PromptBuilder
from levsgl.protocol.request import Question

_BATCHES_PER_BUCKET = 12


@dataclass(frozen=True, slots=True)
class TrainingExample:
    prompt: ScoringPrompt
    target: list[float]
    name: str
    options: list[str]
    """The original option name for each label token."""


def augment_question(question: Question, generator: random.Random) -> tuple[Question, list[int]]:
    """Return a random variant of `question`, and the original index of each of its options."""
    order = list(range(len(question.options)))
    if question.type == "choice":
        generator.shuffle(order)
        return reorder_options(question, order), order
    if question.type == "noul" and generator.random() < 0.5:
        return negate_question(question), order[::-1]
    return question, order


def split_into_microbatches(
    batch: Sequence[TrainingExample], max_tokens: int
) -> list[list[TrainingExample]]:
    """Split `batch`, longest first, into microbatches of at most `max_tokens` after padding.

    An example longer than `max_tokens` gets a microbatch of its own.
    """
    remaining_examples, microbatches = sorted(batch, key=lambda example: -example.prompt.length), []
    while remaining_examples:
        example_count = max(1, max_tokens // remaining_examples[0].prompt.length)
        microbatches.append(remaining_examples[:example_count])
        remaining_examples = remaining_examples[example_count:]
    return microbatches


class BatchSampler:
    """A batch depends only on `seed` and its step, so a resumed run gets the same batches."""

    def __init__(
        self,
        items: Sequence[TaskItem],
        prompt_builder: PromptBuilder,
        max_prompt_length: int,
        batch_size: int,
        seed: int,
    ) -> None:
        self._item_questions = [(item, name) for item in items for name in item.questions]
        self._prompt_builder, self._max_prompt_length = prompt_builder, max_prompt_length
        self._batch_size, self._seed = batch_size, seed
        self._get_epoch_batches = lru_cache(maxsize=1)(self._plan_epoch)
        # Encoding every question now also rejects a prompt that is too long before training.
        self._prompt_lengths = [
            self.build_example(*pair, random.Random(0)).prompt.length
            for pair in self._item_questions
        ]
        self.steps_per_epoch = len(self._get_epoch_batches(0))

    def get_batch(self, step: int) -> list[TrainingExample]:
        """Return the batch for the zero-based optimizer `step`."""
        epoch, batch_index = divmod(step, self.steps_per_epoch)
        generator = random.Random(f"{self._seed} step {step}")
        return [
            self.build_example(*self._item_questions[index], generator)
            for index in self._get_epoch_batches(epoch)[batch_index]
        ]

    def build_example(self, item: TaskItem, name: str, generator: random.Random) -> TrainingExample:
        """Return `item`'s question `name`, augmented with `generator`, as a training example."""
        question, order = augment_question(item.questions[name], generator)
        encoder = PromptEncoder(self._prompt_builder, self._max_prompt_length)
        try:
            prompt = encoder.encode_question(item.state, question)
        except RequestError as error:
            raise DataError(f"{item.task}, item {item.id}: {error}") from None
        target, options = item.targets[name], list(item.questions[name].options)
        return TrainingExample(
            prompt,
            [target[index] for index in order],
            name,
            [options[index] for index in order],
        )

    def _plan_epoch(self, epoch: int) -> list[list[int]]:
        """Return shuffled batches of indices, bucketed by prompt length to reduce padding."""
        generator = random.Random(f"{self._seed} epoch {epoch}")
        order = generator.sample(range(len(self._item_questions)), len(self._item_questions))
        bucket_size, batches = self._batch_size * _BATCHES_PER_BUCKET, []
        for start in range(0, len(order), bucket_size):
            bucket = sorted(
                order[start : start + bucket_size], key=self._prompt_lengths.__getitem__
            )
            batches += [
                bucket[index : index + self._batch_size]
                for index in range(0, len(bucket), self._batch_size)
            ]
        generator.shuffle(batches)
        return batches
