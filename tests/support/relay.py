"""A TCP relay on loopback, in front of a test's own servers, that can break connections."""

import socket
import threading
from contextlib import suppress


class Relay:
    """`route` is given a connection's first bytes, and returns a port and how many bytes to let through."""

    def __init__(self, route):
        self._route = route
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self.sent = bytearray()  # the start of each piece from the client
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=[self._listener.accept()[0]], daemon=True).start()

    def _serve(self, client):
        port, allowance = self._route(client.recv(200, socket.MSG_PEEK))
        with client, socket.create_connection(("127.0.0.1", port)) as server:
            back = threading.Thread(target=self._pump, args=[server, client, allowance, bytearray()])
            back.start()
            self._pump(client, server, allowance, self.sent)
            back.join()

    @staticmethod
    def _pump(source, target, allowance, record):
        with suppress(OSError):
            while allowance > 0 and (data := source.recv(1 << 20)):
                record += data[:100]
                target.sendall(data)
                allowance -= len(data)
        for link in (source, target):
            with suppress(OSError):
                link.shutdown(socket.SHUT_RDWR)
