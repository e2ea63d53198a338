"""The JSON API's routes for the location services."""

from pathlib import Path

import trio
from starlette.responses import Response

from rackbank.agents.web.queries import Query
from rackbank.agents.web.replies import Route, as_json
from rackbank.agents.web.routes.questions import Question, Questions


class Places:
    def __init__(self, folder: Path) -> None:
        self._questions = Questions(folder)
        self._thread = trio.CapacityLimiter(1)

    def routes(self) -> dict[str, Route]:
        return {path: self._route(each) for path, each in self._questions.by_path().items()}

    def _route(self, question: Question) -> Route:
        async def answer(query: Query) -> Response:
            # A thread that is given up on keeps the limiter, so there is never a second.
            return as_json(
                await trio.to_thread.run_sync(
                    question.answer, query, limiter=self._thread, abandon_on_cancel=True
                )
            )

        return Route(answer, question.parameters, "places")
