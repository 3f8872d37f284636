"""Collects what a pipeline warns of, such as an argument that it ignores, for the request that caused it."""

import logging
from contextvars import ContextVar

_MAX_NOTICES, _MAX_CHARACTERS = 8, 300

collected: ContextVar[list[str] | None] = ContextVar("notices", default=None)  # set on a pipeline's thread


class _Collector(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        notices = collected.get()
        if notices is None or record.levelno != logging.WARNING or len(notices) >= _MAX_NOTICES:
            return
        notice = f"The pipeline says: {' '.join(record.getMessage().split())[:_MAX_CHARACTERS]}"
        if notice not in notices:
            notices.append(notice)


logging.getLogger("diffusers").addHandler(_Collector())
