"""Makes a child log as its worker does, however the worker's logging was set up.

A logger that the child's imports have given handlers keeps them. Any other that has handlers in
the worker sends its records there.
"""

import logging
import pickle
import sys
from collections.abc import Callable

from conveyor_pg.values.job import current_job
from conveyor_pg.values.log_fields import job_fields

_PLAIN = (str, int, float, bool, type(None))


def describe_loggers() -> bytes:
    known = [logging.root, *logging.root.manager.loggerDict.copy().values()]
    loggers = [
        (each.name, each.level, each.propagate, each.disabled, _has_handlers(each))
        for each in known
        if isinstance(each, logging.Logger)
    ]
    return pickle.dumps((logging.root.manager.disable, loggers))


def imitate_loggers(described: bytes, send: Callable[[bytes], bool]) -> None:
    disabled_up_to, loggers = pickle.loads(described)
    logging.disable(disabled_up_to)
    for name, level, propagates, is_disabled, has_handlers in loggers:
        logger = logging.getLogger(name)
        logger.setLevel(level)
        logger.propagate, logger.disabled = propagates, is_disabled
        if has_handlers and not _has_handlers(logger):
            logger.addHandler(_Forwarder(name, send))


def handle_record(forwarded: bytes) -> None:
    name, fields = pickle.loads(forwarded)
    record = logging.makeLogRecord(fields)
    for handler in logging.getLogger(name).handlers:
        if record.levelno >= handler.level:
            handler.handle(record)


def _has_handlers(logger: logging.Logger) -> bool:
    return any(not isinstance(each, logging.NullHandler) for each in logger.handlers)


class _Forwarder(logging.Handler):
    def __init__(self, logger_name: str, send: Callable[[bytes], bool]) -> None:
        super().__init__()
        self._logger_name, self._send = logger_name, send

    def emit(self, record: logging.LogRecord) -> None:
        try:
            text = self.format(record)  # This fills in `message` and `exc_text`.
            fields = vars(record) | {"msg": record.message, "args": None, "exc_info": None}
            fields = job_fields(current_job.get()) | fields  # A filter there cannot know the job.
            plain = {name: _as_plain(value) for name, value in fields.items()}
            if not self._send(pickle.dumps((self._logger_name, plain))):
                print(text, file=sys.stderr)
        except Exception:
            self.handleError(record)


def _as_plain(value: object) -> object:
    if type(value) in _PLAIN:
        return value
    if isinstance(value, dict):
        return {str(key): _as_plain(item) for key, item in value.items()}
    return list(map(_as_plain, value)) if isinstance(value, list | tuple) else str(value)
