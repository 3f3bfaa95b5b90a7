"""Reaches actors over Unix sockets."""

import socket
from collections.abc import Callable, Sequence

from headway.runtime.embedded.load_file import ActorLoadFile, map_load
from headway.runtime.embedded.wire import Connection, connect, listen
from headway.runtime.loop import Loop
from headway.runtime.rpc.links import Accept, Handlers, MessageLink


class Sockets:
    """Implements `Transport`."""

    def __init__(self, loop: Loop, hub: MessageLink, own_address: str) -> None:
        self._loop = loop
        self._hub = hub
        self._address = own_address

    def connect(
        self, actor_id: int, address: str, handlers: Handlers, lost: Callable[[], None]
    ) -> tuple[MessageLink, Sequence[int]]:
        load = map_load(address) or (0, 0, 0)  # first, so that its failure leaves nothing open
        return Connection(self._loop, connect(address, 0), handlers, lost), load

    def listen(self, called: Callable[[Accept], None], *, served: bool) -> ActorLoadFile | None:
        def accepted(sock: socket.socket) -> None:
            called(
                lambda handlers, lost, caller: Connection(self._loop, sock, handlers, lost, caller)
            )

        ledger = ActorLoadFile(self._address) if served else None
        listen(self._loop, self._address, accepted)
        self._hub.send("listening", self._address)
        return ledger
