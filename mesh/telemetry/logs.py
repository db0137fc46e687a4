"""One line per event on stderr. Both formats escape control characters in users' text."""

import logging
import sys
import traceback
from typing import TextIO

import structlog
from structlog.typing import ExcInfo, Processor


def configure_logging(level: str = "info", format: str = "text") -> None:
    render: Processor = (
        structlog.processors.JSONRenderer()
        if format == "json"
        else structlog.dev.ConsoleRenderer(
            colors=sys.stderr.isatty(),
            repr_native_str=True,
            sort_keys=False,
            exception_formatter=_indented_traceback,
        )
    )
    structlog.configure(
        processors=[
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso"),
            *([structlog.processors.format_exc_info] if format == "json" else []),
            render,
        ],
        wrapper_class=structlog.make_filtering_bound_logger(logging.getLevelName(level.upper())),
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),
        cache_logger_on_first_use=True,
    )
    logging.basicConfig(handlers=[_FromLibraries()], level=logging.WARNING, force=True)


def _indented_traceback(out: TextIO, exc_info: ExcInfo) -> None:
    """An exception's message may quote a user, who must not be able to start a line."""
    for line in "".join(traceback.format_exception(*exc_info)).rstrip().split("\n"):
        out.write("\n    " + (line if line.isprintable() else repr(line)[1:-1]))


class _FromLibraries(logging.Handler):
    """Gives what asyncio and aiohttp report the same format, and the same escaping."""

    def emit(self, record: logging.LogRecord) -> None:
        if _caller_left(record):
            return
        fields = {"library": record.name, "message": record.getMessage()}
        report = structlog.get_logger()
        write = report.error if record.levelno >= logging.ERROR else report.warning
        write("a library reported a problem", **fields, exc_info=record.exc_info)


def _caller_left(record: logging.LogRecord) -> bool:
    """grpcio reports a failed write as an error if it hears of the caller's leaving only later."""
    error = record.exc_info[1] if record.exc_info else None
    return record.name.startswith("grpc.") and str(error).startswith('Failed "execute_batch"')
