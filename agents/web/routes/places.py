"""The JSON API's routes for the location services."""

from pathlib import Path

import trio
from starlette.responses import Response

from rackbank.agents.web.queries import Query
from rackbank.agents.web.replies import Route, as_json
from rackbank.agents.web.routes.questions import Question, Questions


class Places:
    """The routes about distances and blocks. Their handlers block, so they run in one thread."""

    def __init__(self, folder: Path) -> None:
        self._handlers = Questions(folder)
        self._thread = trio.CapacityLimiter(1)

    def routes(self) -> dict[str, Route]:
        return {path: self._route(each) for path, each in self._handlers.by_path().items()}

    def _route(self, handler: Question) -> Route:
        async def respond(query: Query) -> Response:
            # An abandoned thread keeps the limiter, so there is never a second.
            return as_json(
                await trio.to_thread.run_sync(
                    handler.answer, query, limiter=self._thread, abandon_on_cancel=True
                )
            )

        return Route(respond, handler.parameters, "places")
