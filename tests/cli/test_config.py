"""`levsgl serve` from variables and files, as the files under deploy/ run it."""

import json
import re
import signal

import pytest

import levsgl
from levsgl.cli import serve
from levsgl.cli.main import main
from tests.support.data import NOUL, REPOSITORY_ROOT
from tests.support.http import build_request_body
from tests.support.servers import post_request, start_levsgl, wait_until

DEPLOY_DIRECTORY = REPOSITORY_ROOT / "deploy"


@pytest.fixture
def parse(monkeypatch):
    def parse_arguments(*flags, **variables):
        parsed = []
        monkeypatch.setattr(serve, "run", parsed.append)
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        return None if main(["serve", *map(str, flags)]) else parsed[0]

    return parse_arguments


def test_flags_override_variables_which_override_the_file(parse, tmp_path):
    path = tmp_path / "serve.toml"
    path.write_text(
        'port = 1\nmax_states = 2\nhost = "a"\napi-key = ["b"]\n[max-error]\nteam = 0.1'
    )
    variables = {"LEVSGL_SERVE_PORT": "3", "LEVSGL_SERVE_HOST": "c", "LEVSGL_API_KEY": "d,e"}
    args = parse("--port", 8000, LEVSGL_SERVE_CONFIG=str(path), **variables)
    assert (args.port, args.host, args.max_states, args.api_key) == (8000, "c", 2, ["d", "e"])
    assert args.max_error == [("team", 0.1)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("prot = 1", "'prot' is not an option"),
        ("port =", "not valid TOML"),
        ("json-logs = 7", "true or false"),
    ],
)
def test_invalid_config_names_the_cause(parse, tmp_path, capsys, content, message):
    (tmp_path / "serve.toml").write_text(content)
    assert parse("--config", tmp_path / "serve.toml") is None
    assert message in capsys.readouterr().err


def test_deployment_files_name_real_options_and_paths(parse):
    assert parse("--config", DEPLOY_DIRECTORY / "serve.toml").max_error == [("", 0.05)]
    dockerfile = (DEPLOY_DIRECTORY / "Dockerfile").read_text()
    args = parse(**dict(re.findall(r"(LEVSGL_\w+)=(\S+)", dockerfile)))
    assert (args.host, args.json_logs) == ("0.0.0.0", True)
    sources = [x for line in re.findall("^COPY (.*) ", dockerfile, re.M) for x in line.split()]
    assert all((REPOSITORY_ROOT / source).exists() for source in sources)


def test_sighup_reloads_the_profile_and_logs_are_json(tiny_decider, tiny_model_directory, tmp_path):
    profile = levsgl.Profile(identity=tiny_decider.identity, calibrations=[{}])
    profile.save(path := tmp_path / "profile.json")
    environment = {"LEVSGL_SERVE_JSON_LOGS": "1"}
    with start_levsgl(
        "--model", tiny_model_directory(), "--calibration", path, environment=environment
    ) as server:
        server.wait_until_ready()
        path.write_text("{")
        wait_until(lambda: server.log.count("stays in force") == 1)
        server.process.send_signal(signal.SIGHUP)
        wait_until(lambda: server.log.count("stays in force") == 2)
        response = post_request(server.url, build_request_body(questions=NOUL))
        assert response.json()["x_profile_id"] == profile.id
        entry = json.loads(server.log.splitlines()[-1])
    assert (entry["route"], entry["status"], entry["time"][-6:]) == ("/v1/systemone", 200, "+00:00")
