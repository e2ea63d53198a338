"""Does staging's chores, with real files, sockets and processes."""

from rackbank.scheduling.staging.chores import Fault


class Failed(Exception):
    def __init__(self, text: str, *, is_lasting: bool = False, is_nodes: bool = False) -> None:
        self.fault = Fault(text, is_lasting, is_nodes)
