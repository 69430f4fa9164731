"""Warnings about the rows of requests, for the log and /health."""

import re
import threading
import time

from esmm.serving.served import logger

KEPT_SECONDS = 600
MAX_SUBJECTS = 50


class DataWarnings:
    """Logs and keeps one warning for each column, and drops further ones for `KEPT_SECONDS`."""

    def __init__(self) -> None:
        self._lock, self._by_subject = threading.Lock(), dict[str, tuple[float, str]]()

    def recent(self) -> list[str]:
        with self._lock:
            self._forget_old()
            return [message for _, message in self._by_subject.values()]

    def add(self, message: str) -> None:
        column = re.search(r"(?i)column ('[^']*')", message)
        subject = column[1] if column else re.sub(r"'[^']*'|[\d,.]+", "", message)
        with self._lock:
            self._forget_old()
            if subject not in self._by_subject and len(self._by_subject) < MAX_SUBJECTS:
                self._by_subject[subject] = time.monotonic(), message
                logger.warning(message)

    def _forget_old(self) -> None:
        oldest = time.monotonic() - KEPT_SECONDS
        self._by_subject = {
            subject: entry for subject, entry in self._by_subject.items() if entry[0] > oldest
        }
