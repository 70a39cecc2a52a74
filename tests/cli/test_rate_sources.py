from levsgl.cli import options, serve
from levsgl.cli.main import main
from levsgl.protocol.error_policy import ErrorPolicy


def test_rates_from_the_file_the_environment_and_flags_are_combined(tmp_path, monkeypatch):
    (tmp_path / "serve.toml").write_text('max-error = ["0.05", "team=0.3"]')
    monkeypatch.setenv("LEVSGL_SERVE_MAX_ERROR", "spam=0.02,team=0.2")
    policies = []
    monkeypatch.setattr(serve, "run", lambda args: policies.append(options.get_error_policy(args)))
    main(["serve", "--config", str(tmp_path / "serve.toml"), "--max-error", "team=0.01"])
    assert policies == [ErrorPolicy(0.05, {"spam": 0.02, "team": 0.01})]
