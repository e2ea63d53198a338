"""The D-Bus client, when systemd or the bus does not answer."""

from unittest.mock import Mock

import jeepney
import pytest

from rackbank.agents.adoption.systemd import Systemd
from rackbank.clients import Failure


def test_a_systemd_that_is_too_busy_to_answer_is_called_silent(monkeypatch):
    connection = Mock(**{"send_and_get_reply.side_effect": TimeoutError})
    monkeypatch.setattr("jeepney.io.blocking.open_dbus_connection", lambda *_, **__: connection)
    with pytest.raises(Failure, match=r"\(it is silent\); see that"):
        Systemd().check()


def test_a_bus_that_takes_no_more_connections_is_a_failure_like_any_other(monkeypatch):
    hello = jeepney.message_bus.Hello()
    refusal = jeepney.new_error(hello, "org.freedesktop.DBus.Error.LimitsExceeded", "s", ("full",))
    connect = Mock(side_effect=jeepney.DBusErrorResponse(refusal))
    monkeypatch.setattr("jeepney.io.blocking.open_dbus_connection", connect)
    with pytest.raises(Failure, match="LimitsExceeded"):
        Systemd().check()
