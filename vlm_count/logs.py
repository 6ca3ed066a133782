"""The default logging configuration of this project's packages."""

import logging
import sys


class StderrHandler(logging.Handler):
    """Writes each record to the current `sys.stderr`, above any progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        """Write the formatted `record`."""
        from tqdm.auto import tqdm  # not at module level, because importing any package imports this module

        try:
            tqdm.write(self.format(record), file=sys.stderr)
        except Exception:
            self.handleError(record)


def configure_package_logger(package_name: str) -> None:
    """Send the INFO records of the logger `package_name` to stderr, unless the application has configured it.

    The records do not propagate, because a handler on the root logger would print them a second time.
    """
    logger = logging.getLogger(package_name)
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
    if not logger.handlers:
        logger.addHandler(StderrHandler())
        logger.propagate = False
