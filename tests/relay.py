"""A middlebox on loopback: a proxy, a firewall that blocks WebSockets, or a link that fails."""

import select
import socket
import socketserver
import threading


class Relay(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, target_port):
        super().__init__(("127.0.0.1", 0), _Connection)
        self.target_port, self.port = target_port, self.server_address[1]
        self.url = f"ws://127.0.0.1:{self.port}/jsonrpc"
        self.openings = []  # the first bytes of each connection
        self.transcripts = []  # of each connection: what the client sent, and what the server did
        self.blocks_websockets = False
        self.swallow_reply_with = None  # cuts the link at the first reply that holds these bytes
        self.dead_through = 0  # connections up to this one stay open and carry nothing
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """Peers that vanish are what these tests are about."""


class _Connection(socketserver.BaseRequestHandler):
    def handle(self):
        relay, near = self.server, self.request
        opening = near.recv(65536)
        relay.openings.append(opening)
        number = len(relay.openings)
        relay.transcripts.append(transcript := (bytearray(opening), bytearray()))
        if relay.blocks_websockets and b"websocket" in opening.lower():
            near.sendall(b"HTTP/1.1 403 Forbidden\r\nContent-Length: 0\r\n\r\n")
            return
        with socket.create_connection(("127.0.0.1", relay.target_port)) as far:
            for end in (near, far):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if opening.startswith(b"CONNECT"):
                near.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            else:
                far.sendall(opening)
            while True:
                source = select.select([near, far], [], [])[0][0]
                if not (data := source.recv(65536)):
                    return
                transcript[source is far].extend(data)
                if source is far and relay.swallow_reply_with and relay.swallow_reply_with in data:
                    relay.swallow_reply_with = None
                    return
                if number > relay.dead_through:
                    (far if source is near else near).sendall(data)
