"""A TCP proxy on loopback that breaks on request."""

import contextlib
import socket
import threading
import time

from django_redislock.redis_client import resp

from .servers import cache_settings


class Proxy:
    def __init__(self, target_port, delay=0, handshake=0, port=0):
        """`delay` is added in each direction, and `handshake` once for each connection."""
        self._delay, self._handshake = delay, handshake
        self.target_port = target_port
        self._listener = socket.create_server(("127.0.0.1", port), backlog=256)
        self.port = self._listener.getsockname()[1]
        self.url = f"redis://127.0.0.1:{self.port}/0"
        self.caches = cache_settings(self.url)
        self._links = []
        self._down = False
        self._flowing = threading.Event()
        self._flowing.set()
        self._traps = []
        self._delays = []
        self._answers = {}
        self.replies_lost = 0
        self.connected_at = []  # each attempt, also those that were turned away
        self.writes = None  # make it a list to collect what clients send
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        """Close every connection, and each new one."""
        self._down = True
        for link in list(self._links):
            link.close()

    def stall(self):
        """Hold all traffic back, as a server that hangs does."""
        self._flowing.clear()

    def mend(self):
        self._down = False
        self._flowing.set()

    def lose_reply_to(self, marker, *, silently=False):
        """The next request with these bytes takes effect, but its reply never arrives."""
        self._traps.append((marker, silently))

    def delay_request(self, marker):
        """The next request with these bytes stays in the network until its `deliver()`."""
        self._delays.append(delayed := _Delayed(marker))
        return delayed

    def answer(self, command, text):
        """From now on, this command gets that text as its reply."""
        self._answers[resp.pack([command])] = resp.pack([(b"ECHO", text)])

    def refuse(self, command, error):
        """From now on, this command gets that error as its reply."""
        script = b"return {err = ARGV[1]}"
        self._answers[resp.pack([command])] = resp.pack([(b"EVAL", script, b"0", error)])

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                self.connected_at.append(time.monotonic())
                try:
                    if self._down:
                        raise ConnectionRefusedError
                    link = _Link(client, socket.create_connection(("127.0.0.1", self.target_port)))
                except OSError:
                    client.close()
                    continue
                self._links.append(link)
                for ends in ((link.client, link.server), (link.server, link.client)):
                    threading.Thread(target=self._pump, args=(link, *ends), daemon=True).start()

    def _pump(self, link, source, sink):
        if source is link.client:
            time.sleep(self._handshake)
        with contextlib.suppress(OSError):
            while (data := source.recv(65536)) and not self._down:
                self._flowing.wait()
                if source is link.client:
                    if self.writes is not None:
                        self.writes.append(data)
                    for delayed in self._delays:
                        if delayed.hold_back(data):
                            break
                    for request, echo in self._answers.items():
                        data = data.replace(request, echo)
                    link.trap = link.trap or self._spring_trap(data)
                elif link.trap:
                    self.replies_lost += 1
                    if link.trap[1]:
                        continue
                    break
                if self._delay:
                    time.sleep(self._delay)
                sink.sendall(data)
        link.close()
        source.close()
        with contextlib.suppress(ValueError):
            self._links.remove(link)

    def _spring_trap(self, data):
        for trap in list(self._traps):
            if trap[0] in data:
                with contextlib.suppress(ValueError):
                    self._traps.remove(trap)
                    return trap
        return None

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.cut()
        self._flowing.set()
        for delayed in self._delays:
            delayed.deliver()


class _Delayed:
    def __init__(self, marker):
        self._marker, self._caught, self._due = marker, threading.Lock(), threading.Event()
        self.is_caught, self.deliver = self._caught.locked, self._due.set

    def hold_back(self, data):
        if self._marker in data and self._caught.acquire(blocking=False):
            self._due.wait()
            return True
        return False


class _Link:
    def __init__(self, client, server):
        self.client, self.server, self.trap = client, server, None
        for end in (client, server):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def close(self):
        for end in (self.client, self.server):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
