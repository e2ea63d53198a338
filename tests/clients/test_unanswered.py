"""Tests of the advice that a user gets when the local agent dies before it replies."""

import json
import socket
import threading

import pytest

from rackbank.agents.network import local_client
from rackbank.clients import Failure, Jobs


@pytest.fixture
def jobs(tmp_path, monkeypatch):
    """A client whose agent closes the connection once it has read a request."""

    def serve():
        with listener.accept()[0] as connection, connection.makefile("rwb", 0) as lines:
            lines.write(json.dumps({"name": "n1", "in_tree": True}).encode() + b"\n")
            lines.readline()

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(local_client, "socket_folders", lambda folder: [tmp_path])
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind("n1.sock")
        listener.listen()
        threading.Thread(target=serve, daemon=True).start()
        yield Jobs(tmp_path)


def test_a_submission_without_an_answer_may_yet_run(jobs):
    with pytest.raises(Failure, match=r"didn't answer.*may yet run"):
        jobs.submit("web", ["true"])


def test_a_question_without_an_answer_may_be_repeated(jobs):
    with pytest.raises(Failure, match=r"didn't answer.*try again"):
        jobs.latest()
