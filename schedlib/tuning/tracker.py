"""A client for TVM's RPC tracker in which nothing waits for ever."""

import os
import socket
import struct
import time
from typing import Any

from tvm.rpc import base

from schedlib.base.errors import SchedlibError

_ANSWER_SECONDS = 3
_DEFAULT_PORT = "9190"


class Tracker:
    def __init__(self, address: str | None, key: str):
        if not isinstance(key, str) or not key:
            raise SchedlibError(
                f"rpc_key must be the key that the servers registered, not {key!r}."
            )
        if address is None:
            host = os.environ.get("TVM_TRACKER_HOST") or "127.0.0.1"
            address = f"{host}:{os.environ.get('TVM_TRACKER_PORT') or _DEFAULT_PORT}"
        host, _, port = str(address).rpartition(":")
        if not host or not port.isdecimal() or not 0 < int(port) < 65536:
            raise SchedlibError(f'rpc_tracker must be "host:port", not {address!r}.')
        self.key, self.address = key, str(address)
        self._endpoint = (host.strip("[]"), int(port))

    def servers(self) -> list[tuple[str, str, int]]:
        """The key, host and port of each server that is connected to the tracker."""
        summary = self._ask([base.TrackerCode.SUMMARY], _ANSWER_SECONDS)
        if summary is None:
            raise self._unreachable("it does not answer")
        infos = summary["server_info"]
        return [(info["key"].removeprefix("server:"), *info["addr"][:2]) for info in infos]

    def count_servers(self) -> int:
        return sum(key == self.key for key, *_ in self.servers())

    def check_key(self) -> None:
        keys = sorted({key for key, *_ in self.servers()})
        if self.key not in keys:
            known = f"Its keys are: {', '.join(keys)}." if keys else "It has no servers at all."
            raise SchedlibError(
                f"The tracker at {self.address} has no server under the key {self.key!r}. {known}"
            )

    def request(self, seconds: float) -> tuple[str, int, str] | None:
        """The host, port and ticket of a free server, if there is one within `seconds`."""
        server = self._ask([base.TrackerCode.REQUEST, self.key, "", 1], seconds)
        return None if server is None else (server[0], server[1], server[2])

    def still_lists(self, server: tuple[str, int, str]) -> bool:
        time.sleep(0.3)  # The tracker needs a moment to notice a closed connection.
        return (self.key, *server[:2]) in self.servers()

    def _ask(self, message: list[Any], seconds: float) -> Any:
        magic = struct.pack("<i", base.RPC_TRACKER_MAGIC)
        try:
            with socket.create_connection(self._endpoint, _ANSWER_SECONDS) as tracker:
                tracker.sendall(magic)
                if base.recvall(tracker, 4) != magic:
                    raise self._unreachable("something else is listening there")
                base.sendjson(tracker, message)
                tracker.settimeout(seconds)
                try:
                    return base.recvjson(tracker)[1]
                except TimeoutError:
                    return None
        except OSError as error:
            raise self._unreachable(error.strerror or str(error)) from error

    def _unreachable(self, cause: str) -> SchedlibError:
        return SchedlibError(
            f"No RPC tracker at {self.address}: {cause}. Start one with "
            "`python -m tvm.exec.rpc_tracker`, or give its address as rpc_tracker."
        )


def tracker_for(rpc_key: str | None, address: str | None) -> Tracker | None:
    """One that has servers under the key; or None, to run on this machine."""
    if rpc_key is None:
        if address is not None:
            raise SchedlibError("rpc_tracker needs rpc_key, the key that its servers registered.")
        return None
    tracker = Tracker(address, rpc_key)
    tracker.check_key()
    return tracker
