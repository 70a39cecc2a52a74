"""Error limits, fallback, reloading, the decision log and metrics, on a scripted model."""

import json
import stat
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest

import levsgl
from levsgl.protocol.error_policy import ErrorPolicy
from levsgl_server.app import create_app
from levsgl_server.decision_log import DecisionLog
from levsgl_server.settings import FallbackSettings, ServerSettings
from tests.support.data import COLOUR_QUESTION, NOUL
from tests.support.http import build_request_body, parse_result
from tests.support.mock_endpoint import build_response, serve_endpoint
from tests.support.routing import build_colour_decider, generate_colour_items
from tests.support.servers import post_request, serve_app, wait_until

QUESTIONS = {"colour": COLOUR_QUESTION}
POLICY = ErrorPolicy(0.1)


@pytest.fixture(scope="module")
def decider(chat_template):
    decider = build_colour_decider(chat_template)
    return decider.with_profile(
        levsgl.calibrate(decider, generate_colour_items(400), certify=0.5).profile
    )


def ask(url, state, questions=QUESTIONS, key=None):
    return parse_result(post_request(url, build_request_body(state, questions), key))


def read_metrics(url, key="none"):
    return httpx2.get(f"{url}/metrics", headers={"Authorization": f"Bearer {key}"}).text


def test_policy_applies_under_any_id_and_an_uncertified_question_abstains(decider):
    with serve_app(create_app(decider, ServerSettings(policy=POLICY))) as url:
        answers = ask(url, "red", QUESTIONS | NOUL).answers
        assert (answers["colour"].x_abstain, answers["q"].x_abstain) == (False, True)
        assert ask(url, "unclear").answers["colour"].x_abstain
    with serve_app(
        create_app(decider, ServerSettings(policy=ErrorPolicy(None, {"colour": 0.1})))
    ) as url:
        answers = ask(url, "unclear", {"other": COLOUR_QUESTION} | NOUL).answers
        assert (answers["other"].x_abstain, answers["q"].x_abstain) == (True, None)


@pytest.mark.parametrize(
    ("policy", "message"),
    [(ErrorPolicy(0.0001), "cannot certify"), (ErrorPolicy(None, {"color": 0.1}), "no question")],
)
def test_policy_that_the_profile_cannot_meet_stops_the_start(decider, policy, message):
    with pytest.raises(levsgl.LevsglError, match=message):
        create_app(decider, ServerSettings(policy=policy))


def test_fallback_answers_only_abstentions_and_its_failure_leaves_them(decider, tmp_path):
    bodies, statuses = [], iter([200, 500, "invalid"])

    def respond(body):
        bodies.append(body)
        status = next(statuses)
        response = build_response(body, "strong", 0.25 if status == 200 else 7)
        return (500, {}, {}) if status == 500 else response

    with serve_endpoint(respond) as fallback_url:
        settings = ServerSettings(
            policy=POLICY, fallback=FallbackSettings(fallback_url), log_path=tmp_path / "log.jsonl"
        )
        with serve_app(create_app(decider, settings)) as url:
            assert ask(url, "red").x_calibrated and not bodies
            result = ask(url, "unclear")
            answer = result.answers["colour"]
            assert (answer.choice, answer.x_fallback, answer.x_abstain) == ("red", "strong", False)
            assert (answer.probabilities["red"], result.x_calibrated) == (0.25, False)
            assert bodies[0]["questions"] == QUESTIONS
            for _ in range(2):
                answer = ask(url, "unclear").answers["colour"]
                assert (answer.x_fallback, answer.x_abstain) == (None, True)
            assert 'levsgl_fallbacks_total{outcome="abstained"} 2.0' in read_metrics(url)
    [item] = levsgl.read_tasks(tmp_path / "log.jsonl")
    assert (item.targets, item.model_labelled_names) == ({"colour": [0.25, 0.75]}, {"colour"})
    assert item.selected_names == {"colour"}


def test_reload_under_load_drops_nothing_and_mixes_nothing(decider, tmp_path, monkeypatch):
    monkeypatch.setattr("levsgl_server.profile_watcher._POLL_INTERVAL_SECONDS", 0.005)
    data = decider.profile.model_dump(mode="json")
    next(iter(data["calibrations"][0]["questions"].values()))["bias"] = [0, 9]
    profiles = [decider.profile, levsgl.Profile.model_validate(data)]
    questions = {"a": COLOUR_QUESTION, "b": COLOUR_QUESTION}
    expected = {
        p.id: decider.with_profile(p).system_one("red", questions).answers for p in profiles
    }
    profiles[0].save(path := tmp_path / "profile.json")
    with (
        serve_app(create_app(decider, ServerSettings(profile_path=path))) as url,
        httpx2.Client() as client,
        ThreadPoolExecutor(4) as pool,
    ):
        body, results = build_request_body("red", questions), []
        for profile in profiles[::-1] * 3:
            futures = [
                pool.submit(client.post, f"{url}/v1/systemone", json=body) for _ in range(20)
            ]
            profile.save(path)
            wait_until(lambda profile=profile: ask(url, "red").x_profile_id == profile.id)
            results += [parse_result(future.result()) for future in futures]
        assert all(result.answers == expected[result.x_profile_id] for result in results)
        path.write_text("{")
        wait_until(lambda: 'levsgl_failures_total{kind="profile_reload"}' in read_metrics(url))
        assert ask(url, "red").x_profile_id == profiles[0].id


def test_metrics_key_sees_every_caller_and_each_calibrated_question(decider):
    settings = ServerSettings(keys=("one", "two"), metrics_key="prometheus", policy=POLICY)
    with serve_app(create_app(decider, settings)) as url, httpx2.Client() as client:
        for index in range(60):
            headers = {"Authorization": f"Bearer {settings.keys[index % 2]}"}
            client.post(
                f"{url}/v1/systemone",
                json=build_request_body("unclear", QUESTIONS),
                headers=headers,
            )
        ask(url, "red", {"colour": NOUL["q"], "private": NOUL["q"]}, "one")
        assert post_request(url, build_request_body(), "prometheus").status_code == 403
        lines = dict(x.rsplit(" ", 1) for x in read_metrics(url, "prometheus").splitlines())
        assert 'levsgl_question_answers_total{question="colour"} 30.0' in read_metrics(url, "two")
    assert lines['levsgl_question_answers_total{question="colour"}'] == "60.0"
    assert lines['levsgl_question_abstentions_total{question="colour"}'] == "61.0"
    assert lines['levsgl_question_profile_misses_total{question="colour"}'] == "1.0"
    drift = lines[
        'levsgl_question_drift{effort="high",kind="confidence",orders="1",question="colour"}'
    ]
    assert float(drift) > 0.5 and "private" not in str(lines)


def test_log_is_private_rotated_and_repaired_after_a_kill(tmp_path):
    path, lines = tmp_path / "log.jsonl", [b'{"id": "req_%d"}\n' % i for i in range(8)]
    path.write_bytes(lines[0] + lines[1][:13])
    log = DecisionLog(path, 3 * len(lines[0]), pytest.fail)
    for line in lines[1:]:
        log.add_line(line)
    log.close()
    paths = [tmp_path / f"log{number}.jsonl" for number in (".2", ".1", "")]
    assert b"".join(path.read_bytes() for path in paths) == b"".join(lines)
    assert {stat.S_IMODE(path.stat().st_mode) for path in paths} == {0o600}
    path.write_text('{"id": "req_9", "labels": {}}')
    DecisionLog(path, 1000, pytest.fail).close()
    assert json.loads(path.read_text())["id"] == "req_9"


def test_log_drops_lines_instead_of_blocking(tmp_path, monkeypatch):
    monkeypatch.setattr("levsgl_server.decision_log._MAX_QUEUED_BYTES", 4)
    drops = []
    log = DecisionLog(tmp_path / "log.jsonl", 1000, lambda: drops.append(1))
    log.add_line(b"too long\n")
    log.close()
    assert drops == [1]
