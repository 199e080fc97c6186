"""Instant queries to Prometheus's HTTP API."""

from __future__ import annotations

import http.client
import json
import math
import urllib.error
import urllib.parse
import urllib.request

from ..errors import ShardguardError
from ..text import SHOWN, quote

LARGEST_ANSWER = 128 << 20
LARGEST_VALUE = 1 << 50

Labels = dict[str, str]


class PrometheusError(ShardguardError):
    """Prometheus did not answer, or its answer cannot be read."""


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *_: object, **__: object) -> None:
        return None


def parse(body: bytes) -> list[tuple[Labels, float]]:
    """{"status": "success", "data": {"result": [{"metric": {"gpu": "0"}, "value": [1798566048, "1"]}]}}

    A sample that can be no size, count or time is left out.
    """
    try:
        answer = json.loads(body)
        if answer["status"] != "success":
            raise PrometheusError(f"Prometheus refused a query: {quote(str(answer['error']))}")
        samples = [
            (
                {key: str(text)[: 4 * SHOWN] for key, text in series["metric"].items()},
                float(series["value"][1]),
            )
            for series in answer["data"]["result"]
        ]
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError, OverflowError):
        start = quote(body[: 2 * SHOWN].decode(errors="replace"))
        raise PrometheusError(
            f"the answer is not Prometheus's: {start}; give the server's base URL"
        ) from None
    return [
        (labels, value) for labels, value in samples if math.isfinite(value) and 0 <= value < LARGEST_VALUE
    ]


class Prometheus:
    def __init__(self, url: str, timeout: float) -> None:
        self.url = url.rstrip("/")
        self._timeout = timeout
        self._opener = urllib.request.build_opener(_NoRedirects)

    def query(self, expression: str, at: int) -> list[tuple[Labels, float]]:
        address = f"{self.url}/api/v1/query?{urllib.parse.urlencode({'query': expression, 'time': at})}"
        try:
            try:
                response = self._opener.open(address, timeout=self._timeout)
            except urllib.error.HTTPError as refusal:
                if refusal.headers.get_content_type() != "application/json":
                    raise
                response = refusal  # its body has the cause
            with response:
                body = response.read(LARGEST_ANSWER + 1)
        except (OSError, ValueError, http.client.HTTPException) as error:
            cause = error.reason if type(error) is urllib.error.URLError else error
            raise PrometheusError(f"cannot query Prometheus at {self.url}: {cause}") from None
        if len(body) > LARGEST_ANSWER:
            raise PrometheusError(f"an answer of Prometheus's is larger than {LARGEST_ANSWER >> 20} MiB")
        return parse(body)
