"""Instant queries to Prometheus's HTTP API."""

from __future__ import annotations

import http.client
import json
from urllib.parse import urlencode
from urllib.request import HTTPHandler, HTTPSHandler, OpenerDirector, ProxyHandler, UnknownHandler

from ..errors import ShardguardError
from ..text import SHOWN, quote

LARGEST_ANSWER = 128 << 20
LARGEST_VALUE = 1 << 50

Labels = dict[str, str]


class PrometheusError(ShardguardError):
    """Prometheus did not answer, or its answer cannot be read."""


def parse(body: bytes) -> list[tuple[Labels, float]]:
    """{"status": "success", "data": {"result": [{"metric": {"gpu": "0"}, "value": [1798566048, "1"]}]}}

    A sample that can be no size, count or time is left out.
    """
    try:
        answer = json.loads(body)
        if answer["status"] != "success":
            raise PrometheusError(f"Prometheus refused a query: {quote(str(answer['error']))}")
        samples = []
        for series in answer["data"]["result"]:
            labels = {key: str(text)[: 4 * SHOWN] for key, text in series["metric"].items()}
            if 0 <= (value := float(series["value"][1])) < LARGEST_VALUE:
                samples.append((labels, value))
        return samples
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError, OverflowError):
        start = quote(body[: 2 * SHOWN].decode(errors="replace"))
        raise PrometheusError(f"the answer is not Prometheus's: {start}; give its base URL") from None


class Prometheus:
    def __init__(self, url: str, timeout: float) -> None:
        self.url = url.rstrip("/")
        self._timeout = timeout
        # Unlike urlopen, this follows no redirect, and returns a refusal, whose body has the cause.
        self._opener = OpenerDirector()
        for handler in (ProxyHandler, HTTPHandler, HTTPSHandler, UnknownHandler):
            self._opener.add_handler(handler())

    def query(self, expression: str, at: int) -> list[tuple[Labels, float]]:
        address = f"{self.url}/api/v1/query?{urlencode({'query': expression, 'time': at})}"
        try:
            with self._opener.open(address, timeout=self._timeout) as response:
                if response.status != 200 and response.headers.get_content_type() != "application/json":
                    raise OSError(f"HTTP error {response.status}")
                body = response.read(LARGEST_ANSWER + 1)
        except (OSError, ValueError, http.client.HTTPException) as error:
            cause = getattr(error, "reason", error)
            raise PrometheusError(f"cannot query Prometheus at {self.url}: {cause}") from None
        if len(body) > LARGEST_ANSWER:
            raise PrometheusError(f"an answer of Prometheus's is larger than {LARGEST_ANSWER >> 20} MiB")
        return parse(body)
