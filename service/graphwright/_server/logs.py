"""The server's log: one JSON object a line, on standard error."""

from __future__ import annotations

import json
import logging
from datetime import UTC, datetime

from graphwright._server.capacity import Capacity, limit_mib

_log = logging.getLogger(__name__)


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        entry = {"time": time, "level": record.levelname.lower(), "event": record.getMessage()}
        return json.dumps(entry | getattr(record, "fields", {}))


def log_as_json() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonFormatter())
    logger = logging.getLogger("graphwright")
    logger.handlers = [handler]
    logger.setLevel(logging.INFO)


def log_sizes(sizes: Capacity) -> None:
    limit = limit_mib()
    fields = sizes._asdict() | {"total_mib": sizes.total_mib, "limit_mib": limit}
    if sizes.total_mib > limit:
        _log.warning("the budgets are over the memory that there is", extra={"fields": fields})
    else:
        _log.info("budgets", extra={"fields": fields})
