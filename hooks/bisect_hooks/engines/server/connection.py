"""JSON over HTTP with one address: bounded in time, size and retries, and never with another host."""

from __future__ import annotations

import json
import multiprocessing
import re
import ssl
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from multiprocessing.pool import ThreadPool
from typing import Any

import httpx
import tenacity

from bisect_hooks.core.errors import Refusal, first_line

DEFAULT_SECONDS = 120.0  # for one reply
MOST_BYTES = 64 << 20
ATTEMPTS = 4
FIRST_WAIT = 0.25  # seconds, doubled for each further attempt
LONGEST_WAIT = 10.0  # whatever Retry-After asks for
MOST_REDIRECTS = 3
REJECTED = (400, 404, 405, 422, 501)  # the server lacks the route, or does not take the request
_PASSING = (429, 500, 502, 503, 504)
_UNMISTAKABLE_KEY = 12  # characters; a shorter key may also be an honest part of a reply


class Rejected(Refusal):
    """An error that the caller said it expects. Uncaught, it reads as any other."""


@dataclass
class _Passing(Exception):
    """A failure that may be gone in a moment."""

    what: str
    wait: float = 0.0


class Connection:
    def __init__(self, url: str, key: str | None, seconds: float | None, concurrency: int) -> None:
        self.url, self._key, self._seconds = url, key, seconds or DEFAULT_SECONDS
        root = url.rstrip("/")
        for ending in ("/chat/completions", "/completions", "/models", "/v1"):
            root = root.removesuffix(ending)
        self._root = root
        self._client = httpx.Client(
            headers={"Accept-Encoding": "identity", **({"Authorization": f"Bearer {key}"} if key else {})},
            timeout=self._seconds,
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
            verify=ssl.create_default_context(),
            trust_env=False,  # no proxy, and no login from .netrc
        )
        # httpx limits each read, not a whole reply. These threads can be left behind when one drips for ever.
        self._threads = ThreadPool(concurrency)

    def close(self) -> None:
        self._threads.terminate()
        self._client.close()

    def ask(self, path: str, body: object = None, expected: Collection[int] = REJECTED) -> Any:
        """GET without a body, else POST. An `expected` status is raised as Rejected, and not retried."""
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(_Passing),
            stop=tenacity.stop_after_attempt(ATTEMPTS),
            wait=_wait,
            reraise=True,
        )
        try:
            return retrying(self._attempt, path, body, expected)
        except _Passing as failure:
            raise self.refusal(f"{failure.what}, in {ATTEMPTS} attempts.") from None

    def ask_if_offered(self, path: str, body: object = None) -> Any:
        """For a route that not every server has, or that a gateway keeps closed. None in place of a table."""
        try:
            answer = self.ask(path, body, (*REJECTED, 401, 403, 500))
        except Rejected:
            return None
        return answer if isinstance(answer, dict) else None

    def refusal(self, predicate: str, kind: type[Refusal] = Refusal) -> Refusal:
        return kind(f"The server at {self.url} {self.without_key(predicate)}")

    def without_key(self, text: str) -> str:
        return re.sub(_spellings(self._key), "<redacted>", text) if self._key else text

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Round code that takes a reply apart."""
        try:
            yield
        except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
            what = f"{type(error).__name__}: {first_line(error)}"
            raise self.refusal(f"sent a reply that does not follow its API ({what}).") from None

    def _attempt(self, path: str, body: object, expected: Collection[int]) -> Any:
        try:
            response, text = self._threads.apply_async(self._exchange, (path, body)).get(self._seconds)
        except (multiprocessing.TimeoutError, httpx.TimeoutException):
            raise self.refusal(
                f"did not finish a reply in {self._seconds:g} seconds; if it is only slow, raise --timeout."
            ) from None
        except httpx.ConnectError as error:
            raise _Passing(f"could not be reached ({first_line(error)})") from None
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise _Passing(f"broke off its reply ({first_line(self._hidden(error))})") from None
        status = response.status_code
        if response.is_success:
            try:
                return json.loads(text)
            except (ValueError, RecursionError):
                what = f"sent a reply to {path} that is not JSON ({self._excerpt(text)})."
                raise self.refusal(what, Rejected if 404 in expected else Refusal) from None
        what = f"answered {path} with status {status} ({self._excerpt(text)})"
        if status in expected:
            raise self.refusal(f"{what}.", Rejected)
        if status in _PASSING:
            asked = response.headers.get("Retry-After", "")
            what = f"is rate-limited: it {what}" if status == 429 else what
            raise _Passing(what, float(asked) if asked.isdecimal() else 0.0)
        if status in (401, 403):
            advice = (
                "check the key" if self._key else "name the variable that holds a key with api_key_env=NAME"
            )
            raise self.refusal(f"{what}; {advice}.")
        raise self.refusal(f"{what}.")

    def _exchange(self, path: str, body: object) -> tuple[httpx.Response, str]:
        content = None if body is None else json.dumps(body)
        headers = {} if body is None else {"Content-Type": "application/json"}
        request = self._client.build_request(
            "GET" if body is None else "POST", self._root + path, content=content, headers=headers
        )
        for _ in range(MOST_REDIRECTS + 1):
            with closing(self._client.send(request, stream=True)) as response:
                if response.next_request is None:
                    return response, self._read(response)
            target = response.next_request.url
            if (target.scheme, target.netloc) != (request.url.scheme, request.url.netloc):
                elsewhere = f"{target.scheme}://{target.netloc.decode()[:200]}"
                raise self.refusal(
                    f"redirects to {elsewhere}, which is not followed; give that address if you trust it."
                )
            request = response.next_request
        raise self.refusal(f"redirects {path} more than {MOST_REDIRECTS} times.")

    def _read(self, response: httpx.Response) -> str:
        data = bytearray()
        for chunk in response.iter_raw():
            data += chunk
            if len(data) > MOST_BYTES:
                raise self.refusal(f"sent a reply with no end: it was cut off at {MOST_BYTES >> 20} MB.")
        text = data.decode(errors="replace")
        return self.without_key(text) if len(self._key or "") >= _UNMISTAKABLE_KEY else text

    def _hidden(self, error: Exception) -> Exception:
        """Before it is shortened, which could leave half a key."""
        return Exception(self.without_key(str(error)) or type(error).__name__)

    def _excerpt(self, text: str) -> str:
        return " ".join(self.without_key(text[:2000]).split())[:200] or "empty"


def _spellings(key: str) -> str:
    """A pattern for the key as it is, or as JSON or a URL may escape any of its characters."""
    return "".join(rf"(?:\\?{re.escape(one)}|(?i:\\u{ord(one):04x}|%{ord(one):02x}))" for one in key)


def _wait(state: tenacity.RetryCallState) -> float:
    failure = state.outcome.exception() if state.outcome else None
    asked = failure.wait if isinstance(failure, _Passing) else 0.0
    return min(max(asked, FIRST_WAIT * 2 ** (state.attempt_number - 1)), LONGEST_WAIT)
