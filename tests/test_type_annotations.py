"""The types that users' type checkers see."""

import mypy.api

from tests.support.data import REPOSITORY_ROOT

USER_CODE = """
from typing import assert_type

from pydantic import BaseModel

import levsgl
from levsgl.testing import FakeDecider


class Ticket(BaseModel):
    urgent: bool


async def use(decider: levsgl.Decider) -> None:
    assert_type(decider.system_one("", {}), levsgl.Result)
    assert_type(await decider.asystem_one("", {}), levsgl.Result)
    assert_type(decider.system_one("", {}, response_model=Ticket), Ticket)
    assert_type(decider.judge("", Ticket).value, Ticket)
    assert_type((await decider.ajudge("", Ticket, effort="low")).value, Ticket)
    assert_type(decider.judge("", Ticket, max_error=0.05).value, Ticket | None)
    assert_type(levsgl.label_rows(decider, [{"a": 1}], {}), list[dict[str, int]])
    await use(FakeDecider({"urgent": True}))
"""


def test_public_api_results_have_expected_static_types(tmp_path, monkeypatch):
    monkeypatch.chdir(REPOSITORY_ROOT)
    (tmp_path / "user.py").write_text(USER_CODE)
    report, _, status = mypy.api.run([str(tmp_path / "user.py")])
    assert status == 0, report
