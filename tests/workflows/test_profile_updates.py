"""No calibration run weakens or drops a stored fit without `--replace`."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from tempfile import mkdtemp

import pytest
from hypothesis import settings, strategies
from hypothesis.stateful import RuleBasedStateMachine, rule, run_state_machine_as_test

import levsgl
from levsgl.calibration.profile import Profile
from levsgl.workflows import calibrate as workflow
from tests.support.data import COLOUR_QUESTION
from tests.support.profiles import (
    QUESTIONS,
    build_biased_decider,
    get_fits,
    run_command,
    write_task,
)


@pytest.fixture
def decider(chat_template, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with build_biased_decider(chat_template) as decider:
        yield decider


@pytest.fixture
def certified_profile(decider):
    """A certified fit for `colour` from 100 labels, also stored in `profile.json`."""
    return levsgl.calibrate(
        decider, read_items("colour", 100), certify=0.5, out="profile.json"
    ).profile


def read_items(name, row_count, **options):
    return levsgl.read_tasks(write_task(Path(f"{name}.jsonl"), name, row_count, **options))


def count_labels(calibration_result):
    """Return the total and the held-out label count of `calibration_result`."""
    held_out_count = calibration_result.evidence.label_count if calibration_result.evidence else 0
    return calibration_result.label_count + held_out_count, held_out_count


@pytest.mark.parametrize(
    ("row_count", "flags"),
    [
        (15, []),
        (40, ["--certify"]),
        (120, []),
        (120, ["--certify=0.1"]),
        (120, ["--general-only"]),
        (15, ["--calibration=none"]),
        (15, ["--calibration=other.json"]),
    ],
)
def test_weaker_run_keeps_the_stored_fit_until_replace(
    decider, certified_profile, row_count, flags
):
    levsgl.calibrate(decider, read_items("colour", 12), out="other.json")
    task_path = write_task(Path("new.jsonl"), "colour", row_count)
    command = ["calibrate", task_path, "--out=profile.json", *flags]
    exit_status, output = run_command(decider, *command)
    assert exit_status == 0
    assert get_fits(Profile.load("profile.json")) == get_fits(certified_profile)
    assert "Kept the stored fit for colour" in output and "→" not in output
    exit_status, output = run_command(decider, *command, "--replace")
    assert exit_status == 0
    assert get_fits(Profile.load("profile.json")) != get_fits(certified_profile)
    assert "the stored fit for colour" in output and "Kept" not in output and "→" in output


def test_returned_profile_keeps_the_stronger_fit_and_reports_only_the_new_one(
    decider, certified_profile
):
    items = read_items("colour", 15) + read_items("shade", 15)
    calibration_result = levsgl.calibrate(decider.with_profile(certified_profile), items)
    assert (
        get_fits(calibration_result.profile)[1, "colour"]
        == get_fits(certified_profile)[1, "colour"]
    )
    assert get_fits(calibration_result.profile)[1, "shade"].label_count == 15
    assert {
        o.name
        for o in [*calibration_result.before.observations, *calibration_result.after.observations]
    } == {"shade"}
    assert calibration_result.notes()[0].startswith("Kept the stored fit for colour")


def test_run_with_more_labels_replaces_the_stored_fit(decider, certified_profile):
    calibration_result = levsgl.calibrate(
        decider, read_items("colour", 120), certify=0.5, out="profile.json"
    )
    assert count_labels(get_fits(Profile.load("profile.json"))[1, "colour"])[0] == 120
    assert calibration_result.profile.id == Profile.load("profile.json").id != certified_profile.id


def test_replace_keeps_the_fit_of_a_question_with_too_few_labels(decider, certified_profile):
    items = read_items("colour", 3) + read_items("shade", 15)
    calibration_result = levsgl.calibrate(decider, items, out="profile.json", replace=True)
    assert (
        get_fits(calibration_result.profile)[1, "colour"]
        == get_fits(certified_profile)[1, "colour"]
    )


def test_model_labels_do_not_replace_a_stored_fit(decider):
    profile = levsgl.calibrate(decider, read_items("colour", 15)).profile
    items = [
        replace(item, model_labelled_names=frozenset({"colour"}))
        for item in read_items("colour", 30)
    ]
    calibration_result = levsgl.calibrate(decider.with_profile(profile), items)
    assert calibration_result.profile == profile
    assert "no new fit" in repr(calibration_result)


def test_labels_for_another_form_of_a_question_refit_its_fitted_form(decider):
    items = read_items("colour", 20)
    profile = levsgl.calibrate(decider, items).profile
    expected = levsgl.calibrate(decider.with_profile(profile), read_items("colour", 40)).profile
    question = COLOUR_QUESTION | {
        "instructions": "Which colour? ",
        "criteria": {"blue": None, "red": None},
    }
    for row_count, expected_profile in [(15, profile), (40, expected)]:
        items = read_items("colour", row_count, question=question)
        assert levsgl.calibrate(decider.with_profile(profile), items).profile == expected_profile


def test_other_profile_does_not_shadow_a_stored_fit_with_another_form(decider, certified_profile):
    question = COLOUR_QUESTION | {"instructions": "Which colour? "}
    other_profile = levsgl.calibrate(decider, read_items("colour", 12, question=question)).profile
    items = read_items("shade", 12)
    calibration_result = levsgl.calibrate(
        decider.with_profile(other_profile), items, out="profile.json"
    )
    result = decider.with_profile(calibration_result.profile).system_one(
        "-", {"q": question | {"x_coverage": 0.8}}
    )
    assert result.answers["q"].x_set


def test_copied_rows_count_once_against_a_stored_fit(decider):
    profile = levsgl.calibrate(decider, read_items("colour", 30)).profile
    items = read_items("colour", 15) * 3
    assert levsgl.calibrate(decider.with_profile(profile), items).profile == profile


def test_general_fit_from_fewer_states_needs_replace(decider):
    profile = levsgl.calibrate(decider, read_items("colour", 40), per_question=False).profile
    decider, items = decider.with_profile(profile), read_items("shade", 15)
    calibration_result = levsgl.calibrate(decider, items, per_question=False)
    assert (calibration_result.profile, calibration_result.after.observations) == (profile, [])
    assert calibration_result.notes()[0].startswith(
        "Kept the stored general fit for choice (40 states)"
    )
    assert levsgl.calibrate(decider, items, per_question=False, replace=True).profile != profile


def test_profile_of_another_model_is_discarded_only_with_replace(decider, certified_profile):
    identity = certified_profile.identity.model_copy(update={"model": "other"})
    certified_profile.model_copy(update={"identity": identity}).save("profile.json")
    content = Path("profile.json").read_bytes()
    task_path = write_task(Path("shade.jsonl"), "shade", 15)
    command = ["calibrate", task_path, "--out=profile.json", "--calibration=none"]
    exit_status, output = run_command(decider, *command)
    assert (exit_status, Path("profile.json").read_bytes()) == (1, content)
    assert "was fitted for other" in output
    assert "Discarded the stored profile" in run_command(decider, *command, "--replace")[1]
    assert get_fits(Profile.load("profile.json")).keys() == {(1, "shade")}


def test_concurrent_runs_on_one_file_keep_both_fits(decider, monkeypatch):
    barrier, lock_file = threading.Barrier(2, timeout=60), workflow.lock_file

    def lock_after_both_runs_have_read(path):
        barrier.wait()
        return lock_file(path)

    monkeypatch.setattr(workflow, "lock_file", lock_after_both_runs_have_read)
    Path("link.json").symlink_to("profile.json")
    with ThreadPoolExecutor() as executor:
        futures = [
            executor.submit(levsgl.calibrate, decider, read_items(name, 20), out=path)
            for name, path in zip(QUESTIONS, ["profile.json", "link.json"], strict=True)
        ]
    assert sorted(len(get_fits(future.result().profile)) for future in futures) == [1, 2]
    assert get_fits(Profile.load("profile.json")).keys() == {(1, "colour"), (1, "shade")}
    assert Path("link.json").is_symlink()


def test_no_sequence_of_runs_loses_a_fit_or_a_certification(decider, tmp_path):
    levsgl.calibrate(decider, read_items("shade", 12), out="other.json")

    class ProfileUpdates(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.path = Path(mkdtemp(dir=tmp_path), "profile.json")

        @rule(
            name=strategies.sampled_from(list(QUESTIONS)),
            row_count=strategies.sampled_from([40, 30, 12, 5]),
            certify=strategies.sampled_from([0.5, 0.0, 0.2]),
            orders=strategies.sampled_from([1, 1, 2]),
            flags=strategies.sampled_from(
                [[], ["--general-only"], ["--replace"], ["--general-only", "--replace"]]
            ),
            source=strategies.sampled_from(["python", None, "none", "other.json"]),
        )
        def run_calibration(self, name, row_count, certify, orders, flags, source):
            items, previous_fits = read_items(name, row_count), self.read_fits()
            if source == "python":
                self.run_in_python(items, certify, orders, flags)
            else:
                exit_status, output = run_command(
                    decider,
                    *["calibrate", f"{name}.jsonl", "--out", self.path, "--save", f"{orders}.run"],
                    *["--certify", certify, "--orders", orders, *flags],
                    *(["--calibration", source] if source else []),
                )
                assert exit_status == 0 or "too few" in output
            fits = self.read_fits()
            for key, previous_fit in previous_fits.items():
                if key != (orders, name):
                    assert fits[key] == previous_fit
                elif "--replace" not in flags:
                    total_count, held_out_count = count_labels(fits[key])
                    assert total_count >= count_labels(previous_fit)[0]
                    assert held_out_count >= count_labels(previous_fit)[1]

        def run_in_python(self, items, certify, orders, flags):
            try:
                levsgl.calibrate(
                    decider.with_profile(Profile.load(self.path) if self.path.exists() else None),
                    items,
                    save=f"{orders}.run",
                    certify=certify,
                    orders=orders,
                    per_question="--general-only" not in flags,
                    replace="--replace" in flags,
                ).profile.save(self.path)
            except levsgl.CalibrationError as error:
                assert "too few" in str(error)

        def read_fits(self):
            return get_fits(Profile.load(self.path)) if self.path.exists() else {}

    run_state_machine_as_test(
        ProfileUpdates,
        settings=settings(
            max_examples=8, stateful_step_count=10, derandomize=True, deadline=None, database=None
        ),
    )
