"""The server's JSON log. A request's image, labels and prompt stay out of it."""

import json
import logging
from datetime import datetime, timezone
from typing import Any

LOG = logging.getLogger("la_neuron.serving")


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, timezone.utc).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "event": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        return json.dumps(entry | ({"traceback": self.formatException(record.exc_info)} if record.exc_info else {}))


def log(event: str, level: int = logging.INFO, **fields: Any) -> None:
    LOG.log(level, event, extra={"fields": fields})


def log_as_json() -> None:
    """For the whole process, so that uvicorn's warnings and Python's have the same form."""
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter())
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.captureWarnings(True)
    LOG.setLevel(logging.INFO)
