import pytest
import sglang as sgl

import levsgl
from levsgl.testing import FakeDecider
from levsgl_programs import pick, route
from tests.support.data import QUESTIONS


def test_fake_answers_requests_with_real_types_and_records_them():
    decider = FakeDecider(
        {"team": "billing", "refund": lambda state: 0.7, "mood": {0: 0.5, 2: 0.5}}
    )
    limited = QUESTIONS["refund"] | {"x_max_error": 0.1, "x_coverage": 0.9}
    result = decider.system_one({"a": 1}, QUESTIONS | {"refund": limited}, orders=2, effort="auto")
    assert (result.choices["team"].choice, result.scores["mood"].score) == ("billing", 1)
    refund = result.answers["refund"]
    assert (refund.noul, refund.x_abstain, refund.x_set) == (0.7, True, [True, False])
    assert decider.calls[0][:2] == ({"a": 1}, "team")
    with decider.pin("a") as pinned:
        assert pinned.system_one(QUESTIONS).answers["refund"].noul == 0.7
    assert levsgl.label_rows(decider, ["a"], QUESTIONS)[0]["team"] == "billing"


def test_fake_refuses_what_the_script_does_not_cover():
    with pytest.raises(levsgl.ProgramError, match="no answer for 'team'"):
        FakeDecider({}).system_one("a", QUESTIONS)
    with pytest.raises(levsgl.RequestError, match="'sales' is not an option of 'team'"):
        FakeDecider({"team": "sales"}).system_one("a", QUESTIONS)


def test_fake_runs_programs():
    @sgl.function
    def choose(s):
        s += "Pick:" + sgl.select("word", ["up", "down"])

    decider = FakeDecider({"route": "b", "word": "down", "Which?": "200"})
    assert decider.run(route, "text", {"a": None, "b": None}).value.route == "b"
    assert decider.run(pick, "text", map(str, range(255)), "Which?", 255).value.choice == "200"
    assert decider.run(choose).state["word"] == "down"
