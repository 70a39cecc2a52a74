import levsgl
from levsgl.protocol.trace import Branch
from tests.support.data import QUESTIONS, STATE


def test_result_is_unchanged_when_trace_records_nothing(tiny_decider, monkeypatch):
    expected = tiny_decider.partitioned("first").system_one(STATE, QUESTIONS, orders=2)
    empty_branch = Branch("", (), (), [], [], 0, [], [], [])
    monkeypatch.setattr("levsgl.program.selects.Branch", lambda **_: empty_branch)
    monkeypatch.setattr("levsgl.program.backend.WaveTrace", lambda *_: None)
    result = tiny_decider.partitioned("second").system_one(STATE, QUESTIONS, orders=2)
    assert result.trace.waves == [None]
    assert result == expected
    assert result.usage.x_computed_tokens > 0 and result.get_engine_seconds() > 0
    for name in QUESTIONS:
        assert (
            result.get_layer_outputs(name)[-1].logprobs
            == expected.get_layer_outputs(name)[-1].logprobs
        )


def test_deserialized_result_is_equal_and_has_no_logprobs(tiny_decider):
    result = tiny_decider.system_one(STATE, QUESTIONS)
    deserialized_result = levsgl.Result.model_validate_json(result.model_dump_json())
    assert deserialized_result == result
    assert deserialized_result.get_layer_outputs("team") == {}
    assert len(result.get_layer_outputs("team")[-1].logprobs) == len(QUESTIONS["team"]["criteria"])
