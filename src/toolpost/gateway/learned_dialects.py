"""What an upstream's refusals have shown about its models, so that not every request is refused."""

import time

from toolpost.protocols.encode_request import Dialect

LESSON_SECONDS = 600  # a refusal may have depended on something else in that request
_MOST_LESSONS = 1000  # clients choose the models' names


class LearnedDialects:
    """Kept apart for each client key, so that one client cannot change what another's are sent."""

    def __init__(self) -> None:
        self._dialects: dict[tuple[str, str], tuple[Dialect, float]] = {}

    def recall(self, client: str, model: str) -> Dialect | None:
        dialect, until = self._dialects.get((client, model), (None, 0.0))
        return dialect if time.monotonic() < until else None

    def learn(self, client: str, model: str, dialect: Dialect) -> None:
        self._dialects[client, model] = dialect, time.monotonic() + LESSON_SECONDS
        if len(self._dialects) > _MOST_LESSONS:
            del self._dialects[next(iter(self._dialects))]
