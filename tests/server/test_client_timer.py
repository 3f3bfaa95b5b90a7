"""The time limits at their real values, on a clock that the test moves."""

from types import SimpleNamespace

from headway.server.transport.connection import ClientTimer


class Client:
    """Stands in for the loop and the transport."""

    def __init__(self):
        self.now, self.unsent, self.dropped_at = 0, 0, None
        self.flow = SimpleNamespace(read_paused=False, write_paused=False)
        self.timer = ClientTimer(self, self, self.flow, self.abort)

    def time(self):
        return self.now

    def call_later(self, seconds, callback):
        self.due, self.callback = self.now + seconds, callback

    def get_write_buffer_size(self):
        return self.unsent

    def abort(self):
        self.dropped_at = self.dropped_at or self.now

    def spend(self, seconds, sending=0, reading=0):
        """The rates are in bytes a second. Gives when it was dropped, if it was."""
        for _ in range(seconds):
            self.now += 1
            self.timer.credit(sending)
            self.unsent -= reading
            if self.now >= self.due:
                self.callback()
        return self.dropped_at


def test_a_head_has_30_seconds_also_late_in_a_connections_life():
    assert Client().spend(100) == 30
    client = Client()
    client.timer.expect_next_request()
    client.spend(100)
    client.timer.expect_request()
    assert client.spend(100) == 130


def test_an_idle_connection_outlasts_clients_pools_and_a_reply_has_no_limit():
    client = Client()
    client.timer.expect_nothing()
    assert client.spend(10_000) is None
    client.timer.expect_next_request()
    assert client.spend(1000) == 10_620


def test_a_slow_upload_may_take_hours_and_pause_but_not_stop():
    client = Client()
    assert client.spend(20_000, sending=1000) is None
    assert client.spend(50) is None
    assert client.spend(100, sending=1000) is None
    assert client.spend(100) == 20_150 + 60


def test_a_body_that_trickles_is_late_unless_the_server_holds_it_back():
    assert Client().spend(100, sending=128) == 40
    client = Client()
    client.flow.read_paused = True
    assert client.spend(1000) is None


def test_a_reader_may_be_slow_but_not_stop():
    client = Client()
    client.unsent, client.flow.write_paused = 10**6, True
    client.timer.expect_reading()
    assert client.spend(900, reading=1) is None
    assert client.spend(100) == 930
