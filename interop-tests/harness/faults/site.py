"""Two replicas, two workers and their database, each on a machine of its own."""

import re
import signal
import subprocess
import threading
import time
from pathlib import Path

import httpx

from harness.cluster import PUBLIC_URL, Cluster, to
from harness.faults.network import Machine, Network
from harness.faults.record import PATIENCE, Record, say, within
from harness.hub import BINARY, Hub
from harness.partner import HTTP, Caller, Key, presenting
from harness.postgres import Postgres

LEASE = 3
TIMEOUT = httpx.Timeout(5, connect=1)
PORT = 7420


class Node:
    """A replica or a worker. As under a service manager, it is started again whenever it ends."""

    def __init__(self, hub: Hub, machine: Machine, command: str, record: Record) -> None:
        self.hub, self.machine, self.command, self.record = hub, machine, command, record
        self.name = machine.name
        # Whoever holds it may end the process, and it stays down until they let go.
        self.held = threading.Lock()
        hub.launcher = list(machine.launcher)
        socket = httpx.HTTPTransport(uds=str(hub.folder / ".lazaret/operator.sock"))
        self.operator = httpx.Client(transport=socket, base_url="http://hub", timeout=TIMEOUT)

    @property
    def process(self) -> subprocess.Popen[str]:
        assert self.hub.process
        return self.hub.process

    def start(self) -> None:
        """Does not wait until it is ready, which it cannot be during some faults."""
        with (self.hub.folder / "stderr").open("a") as log:
            command = [*self.machine.launcher, str(BINARY), self.command]
            self.hub.process = subprocess.Popen(
                command, cwd=self.hub.folder, stdout=log, stderr=log, text=True
            )

    def supervise(self) -> None:
        with self.held:
            if (status := self.process.poll()) is None:
                return
            last = self.hub.stderr().splitlines()[-1]
            say(f"{self.name} has exited {status}: {last}")
            # A replica cannot start without its database, and says so.
            is_excused = status > 0 and re.match(r"error\[(store_unavailable|database_\w+)\]", last)
            self.record.expect("processes", is_excused, f"{self.name} exited {status}: {last}")
            self.record.count("starts that failed")
            self.start()

    def send(self, request: httpx.Request, stream: bool = False) -> httpx.Response | None:
        """`None` if no answer came."""
        request = to(self.hub, request)
        request.extensions["timeout"] = TIMEOUT.as_dict()
        try:
            return HTTP.send(request, stream=stream)
        except httpx.TransportError:
            return None

    def operate(self, path: str, body: object = None) -> httpx.Response | None:
        """On the socket, since a command that found no hub there would take its place."""
        try:
            return self.operator.request("GET" if body is None else "POST", path, json=body)
        except httpx.TransportError:
            return None

    def admit(self, *agents: str) -> Caller | None:
        key = Key()
        terms = {"did": key.did, "agents": agents, "expires_in": 86400}
        reply = self.operate(
            "/v1/partners", {"terms": {**terms, "drop_attestation": False, "drop_quota": False}}
        )
        return Caller(PUBLIC_URL, presenting(reply.json()), [key]) if reply and reply.is_success else None


class Site:
    def __init__(self, folder: Path, network: Network, config: str, record: Record) -> None:
        self.network, self.record = network, record
        self.database = network.add("database")
        self.postgres = Postgres(
            folder / "database", host=self.database.address, launcher=self.database.launcher
        ).start()
        self.url = self.postgres.new_database()
        cluster = Cluster(folder, config, self.url, f'workers = true\nlease = "{LEASE}s"')
        self.replicas, self.workers = list[Node](), list[Node]()
        for name in ("replica0", "replica1"):
            machine = network.add(name)
            node = Node(cluster.replica(machine.address), machine, "serve", record)
            node.hub.port = PORT
            node.hub.configure(node.hub.config)
            node.start()
            assert within(PATIENCE, lambda: self.card(node)), node.hub.stderr()  # noqa: B023
            self.replicas.append(node)
        for name in ("worker0", "worker1"):
            worker = cluster.worker()
            self.workers.append(Node(worker, network.add(name), "worker", record))
            worker.start(cluster.token())
        self.nodes = [*self.replicas, *self.workers]
        for node in self.nodes:
            record.repeat(0.3, node.supervise)

    @staticmethod
    def card(replica: Node) -> bool:
        reply = replica.send(Caller(PUBLIC_URL).request("/.well-known/agent-card.json", method="GET"))
        return bool(reply and reply.is_success)

    def is_whole(self) -> bool:
        """Whether each replica serves, and has the other and both workers."""
        for replica in self.replicas:
            for path, sign in (("/v1/replicas", "address"), ("/v1/workers", "offer")):
                reply = replica.operate(path)
                if not (reply and reply.is_success and sum(bool(one[sign]) for one in reply.json()) == 2):
                    return False
        return all(map(self.card, self.replicas))

    def stop(self) -> None:
        """In good order, so that the workers remove their cgroups."""
        for node in self.nodes:
            node.process.terminate()
            time.sleep(0.1)
            node.process.send_signal(signal.SIGINT)
            has_stopped = within(PATIENCE, lambda: node.process.poll() is not None)  # noqa: B023
            self.record.expect("processes", has_stopped, f"{node.name} does not stop")
            said = node.hub.stderr()
            self.record.expect("processes", "panicked" not in said, f"{node.name} has panicked")
            self.record.count("replicas fenced", said.count("error[replica_fenced]"))
        self.postgres.stop()
