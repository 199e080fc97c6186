"""A real Prometheus that scrapes `shardguard watch` on every node of a cluster."""

import contextlib
import json
import subprocess
import urllib.parse

from shardguard.sandbox.cluster import free_ports
from tests.helpers.clusters import wait_for
from tests.site.accounting import programs
from tests.site.monitor.actors import fetch


class Server:
    def __init__(self, port):
        self.port, self.url = port, f"http://127.0.0.1:{port}"

    def ask(self, path, **parameters):
        return json.loads(fetch(self.port, f"/api/v1/{path}?{urllib.parse.urlencode(parameters)}"))["data"]

    def has(self, expression):
        with contextlib.suppress(OSError):  # it is still starting
            return self.ask("query", query=expression)["result"]


@contextlib.contextmanager
def scraping(cluster):
    services, (port,) = [cluster.watch(node) for node in cluster.nodes], free_ports(1)
    targets = [f"127.0.0.1:{service.port}" for service in services]
    config = {
        "global": {"scrape_interval": "500ms"},
        "scrape_configs": [{"job_name": "gpus", "static_configs": [{"targets": targets}]}],
    }
    (cluster.folder / "prometheus.yml").write_text(json.dumps(config))
    flags = [f"--config.file={cluster.folder}/prometheus.yml", f"--storage.tsdb.path={cluster.folder}/tsdb"]
    flags += [f"--web.listen-address=127.0.0.1:{port}", "--log.level=warn"]
    with subprocess.Popen([programs.usr() / "bin/prometheus", *flags]) as process:
        try:
            server = Server(port)
            wait_for(
                lambda: server.has(f"count(shardguard_gpu_memory_bytes{{gpu='0'}}) == {len(targets)}"), 90
            )
            yield server
        finally:
            process.kill()
