"""Does staging's chores, with real files, sockets and processes."""

from rackbank.scheduling.staging.io_requests import IoFailure


class IoRequestError(Exception):
    def __init__(self, text: str, *, is_lasting: bool = False, is_nodes: bool = False) -> None:
        self.failure = IoFailure(text, is_lasting, is_nodes)
