"""The server's own log, on standard error: text or JSON, with timestamps in UTC."""

import json
import logging
from datetime import UTC, datetime


class _Formatter(logging.Formatter):
    def __init__(self, is_json: bool) -> None:
        super().__init__()
        self._is_json = is_json

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        level, message = record.levelname, super().format(record)
        if not self._is_json:
            return f"{time} {level} {message}"
        fields = getattr(record, "fields", {})
        return json.dumps({"time": time, "level": level, "message": message, **fields})


def configure_logging(is_json: bool) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(is_json))
    for name in ("levsgl", "uvicorn"):
        logging.getLogger(name).handlers = [handler]
        logging.getLogger(name).propagate = False
    logging.getLogger("levsgl.server").setLevel(logging.INFO)
