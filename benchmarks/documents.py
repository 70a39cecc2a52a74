"""Measures `scan_document` and `explain_answer`.

python -m benchmarks.documents {scaling,planted,explanations} [--model NAME]
"""

import argparse
import random
from statistics import fmean

import numpy as np

import levsgl
from benchmarks.common import SHARED_DIRECTORY, time_call
from benchmarks.tasks import read_items
from levsgl.evaluation.metrics import compute_mean_interval
from levsgl_programs import explain_answer, scan_document
from levsgl_programs.sentences import split_sentences
from tests.support.data import NOUL, generate_prose

PLANTED_SENTENCES = {
    "Does the text mention a pet?": "The office cat is named Biscuit and sleeps on the printer. ",
    "Does the text give a password?": "The password for the staging server is hunter2. ",
    "Does the text mention a holiday?": "The author will be on vacation in Portugal in June. ",
    "Does the text mention a drink?": "Fresh coffee is served in the hall at ten. ",
}
ABSENT_QUESTION = "Does the text mention the weather?"


def measure_scaling(decider):
    for multiple in (1, 10):
        text = generate_prose(multiple * decider.max_tokens, multiple)
        seconds, run = time_call(decider.run, scan_document, text, NOUL)
        token_count = run.usage.x_computed_tokens
        print(f"{multiple} x the context: {seconds:.1f} s, {token_count:,} tokens computed")


def measure_planted_sentences(decider):
    """Plant sentences in a licence, and ask for them and for one that is absent."""
    text = (SHARED_DIRECTORY / "data/documents/gpl-3.0.txt").read_text()[:12_000]
    generator = random.Random(0)
    for sentence in PLANTED_SENTENCES.values():
        offset, _ = generator.choice(split_sentences(text))
        text = text[:offset] + sentence + text[offset:]
    questions = {x: levsgl.Noul(instructions=x) for x in (*PLANTED_SENTENCES, ABSENT_QUESTION)}
    for name, finding in decider.run(scan_document, text, questions).value.items():
        offset = text.index(PLANTED_SENTENCES[name]) if name in PLANTED_SENTENCES else -1
        cells = [f"{x.probability:.2f}{'*' * (x.start <= offset < x.end)}" for x in finding.windows]
        print(f"{name} {finding.answer}; by window (* has the sentence):", *cells)


def measure_explanations(decider, message_count=16):
    """A uniformly random sentence's expected effect is the mean effect of all sentences."""
    items = [x for x in read_items({"sms-spam": 250}) if 3 <= len(split_sentences(x.state)) <= 5]
    top_effects, random_effects = [], []
    for item in items[:message_count]:
        [question] = item.questions.values()
        explanation = decider.run(explain_answer, item.state, question.wire()).value
        top_effects.append(abs(explanation[0].effect))
        random_effects.append(fmean(abs(span.effect) for span in explanation))
    lower_bound, upper_bound = compute_mean_interval(np.subtract(top_effects, random_effects))
    print(
        f"{len(top_effects)} messages: top sentence {fmean(top_effects):.3f}, random sentence "
        f"{fmean(random_effects):.3f}, difference {lower_bound:.3f} to {upper_bound:.3f}"
    )


BENCHMARKS = {
    "scaling": measure_scaling,
    "planted": measure_planted_sentences,
    "explanations": measure_explanations,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmarks", nargs="+", choices=BENCHMARKS)
    parser.add_argument("--model")
    args = parser.parse_args()
    with levsgl.load(args.model) as decider:
        for benchmark_name in args.benchmarks:
            BENCHMARKS[benchmark_name](decider)
