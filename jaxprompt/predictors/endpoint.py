"""Next-token probabilities from an OpenAI-compatible server. Only the address that the user gave is ever contacted."""

import hashlib
import json
import math
import os
import sqlite3
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing
from typing import Any
from urllib.parse import urlsplit

from jaxprompt.cache import cache_folder
from jaxprompt.errors import JaxpromptError

type Reply = dict[str, float]
"""The probabilities of the likeliest next tokens."""

_MOST_TOKENS, _MOST_LEGACY_TOKENS = 20, 5
_RETRIES = 6
_SECONDS = 120.0
_SENTINEL = -9000.0  # servers give -9999 for a token whose probability they do not know


class Endpoint:
    """A client for one model on an OpenAI-compatible server.

    The API key is read from OPENAI_API_KEY for each batch of requests, and is never stored.
    """

    def __init__(self, url: str, model: str, concurrency: int) -> None:
        try:
            address = urlsplit(url)
            valid = address.scheme in ("http", "https") and address.hostname and address.port != 0
        except ValueError:
            valid = False
        if not valid:
            raise JaxpromptError("endpoint must be an address such as http://127.0.0.1:8080/v1.")
        if address.username or address.password or address.query:
            raise JaxpromptError("endpoint cannot hold a password or a query. Put the key in OPENAI_API_KEY.")
        self.chat = url.rstrip("/").endswith("/chat/completions")
        self.url = url.rstrip("/").removesuffix("/completions").removesuffix("/chat")
        self.model, self.concurrency = model, concurrency
        self._tokens = _MOST_TOKENS
        self._settings: dict[str, Any] = {"max_tokens": 1, "temperature": 0}

    def at(self, url: str, concurrency: int) -> "Endpoint":
        """Return a client for the same model at `url`.

        If the address is unchanged, the new client keeps the request settings that the server is known to accept.
        """
        other = Endpoint(url, self.model, concurrency)
        if (other.url, other.chat) == (self.url, self.chat):
            other._tokens, other._settings = self._tokens, self._settings
        return other

    def replies(self, prompts: Sequence[str], progress: Callable[[int], object]) -> list[Reply]:
        """Return the reply to each prompt.

        Each reply is cached on disk as it arrives, so a run that is interrupted and restarted pays for none twice.
        """
        digests = [
            hashlib.sha256(json.dumps([self.url, self.chat, self.model, prompt]).encode()).hexdigest()
            for prompt in prompts
        ]
        with closing(_open_cache()) as cache:
            lookup = "SELECT digest, reply FROM replies WHERE digest = ?"
            found = {
                key: json.loads(reply) for digest in set(digests) for key, reply in cache.execute(lookup, [digest])
            }
            missing = {digest: prompt for digest, prompt in zip(digests, prompts, strict=True) if digest not in found}
            progress(len(prompts) - len(missing))

            def keep(digest: str, reply: Reply) -> None:
                found[digest] = reply
                cache.execute("INSERT OR REPLACE INTO replies VALUES (?, ?)", [digest, json.dumps(reply)])
                progress(1)

            if missing:
                self._fetch(missing, keep)
        return [found[digest] for digest in digests]

    def _fetch(self, prompts: dict[str, str], keep: Callable[[str, Reply], None]) -> None:
        """Send the prompts, which are keyed by digest, concurrently. Call `keep(digest, reply)` for each reply."""
        try:
            import openai
        except ImportError:
            raise JaxpromptError("An endpoint needs OpenAI's client: install jaxprompt's 'api' extra.") from None

        key = os.environ.get("OPENAI_API_KEY", "").strip()
        if not (key.isascii() and key.isprintable()):
            raise JaxpromptError(
                "OPENAI_API_KEY holds a character that no key has, such as a curly quote. Set it again."
            )
        # The client obeys Retry-After. Redirects are off, since they would send the text to an address that the user
        # did not give. For the same reason, a proxy from the environment is used only for encrypted (https) traffic.
        transport = openai.DefaultHttpxClient(follow_redirects=False, trust_env=self.url.lower().startswith("https:"))
        client = openai.OpenAI(
            base_url=self.url, api_key=key or "none", max_retries=_RETRIES, timeout=_SECONDS, http_client=transport
        )
        with client, ThreadPoolExecutor(self.concurrency) as pool:
            waiting = {pool.submit(self._ask, client, prompt): digest for digest, prompt in prompts.items()}
            try:
                for future in as_completed(list(waiting)):
                    keep(waiting.pop(future), future.result())
            except openai.OpenAIError as error:
                cause = str(error).replace(key, "***") if key else str(error)
                raise JaxpromptError(
                    f"{self.url} did not score a prompt: {cause[:300]!r}. {self._cure(error)}"
                ) from None
            finally:
                pool.shutdown(cancel_futures=True)
                for future, digest in waiting.items():  # Requests that were in flight are paid for, so keep them.
                    if not future.cancelled() and future.exception() is None:
                        keep(digest, future.result())

    def _ask(self, client: Any, prompt: str) -> Reply:
        """Return the reply to one prompt. If the server rejects a request setting, change the setting and retry."""
        import openai

        prompt, tokens, settings = prompt.encode(errors="replace").decode(), self._tokens, self._settings
        common = {"model": self.model, **settings}
        try:
            if self.chat:
                messages = [{"role": "user", "content": prompt}]
                raw = client.chat.completions.with_raw_response.create(
                    messages=messages, logprobs=True, top_logprobs=tokens, **common
                )
            else:
                raw = client.completions.with_raw_response.create(prompt=prompt, logprobs=tokens, **common)
        except openai.BadRequestError as error:
            if self.chat and "max_tokens" in settings and "max_tokens" in str(error):
                # Newer models have another name for max_tokens, and refuse a limit as low as one token.
                self._settings = _without(settings, "max_tokens") | {"max_completion_tokens": 16}
            elif "temperature" in settings and "temperature" in str(error):
                self._settings = _without(settings, "temperature")
            elif tokens != _MOST_LEGACY_TOKENS and "logprobs" in str(error):
                self._tokens = _MOST_LEGACY_TOKENS
            else:
                raise
            return self._ask(client, prompt)
        return self._parse(raw.text)

    def _parse(self, text: str) -> Reply:
        reply: Reply = {}
        try:
            given = json.loads(text)["choices"][0]["logprobs"]
            # There is no entry if the model ended its text at once.
            # "content" marks the chat format, which some servers use for completions too.
            if "content" in given and not given.get("top_logprobs"):
                pairs = [
                    (candidate["token"], candidate["logprob"])
                    for entry in given["content"][:1]
                    for candidate in entry["top_logprobs"]
                ]
            else:
                pairs = [pair for entry in given["top_logprobs"][:1] for pair in entry.items()]
            for token, log_prob in pairs:
                if log_prob is not None and log_prob > _SENTINEL:
                    reply[token] = reply.get(token, 0.0) + math.exp(min(log_prob, 0.0))
        except (ValueError, LookupError, TypeError, AttributeError):
            raise JaxpromptError(
                f"{self.url} sent no log-probabilities for {self.model!r}. Choose a model that reports them: "
                "reasoning models do not."
            ) from None
        return reply

    def _cure(self, error: Exception) -> str:
        """Return advice for the user on a failed request."""
        status = getattr(error, "status_code", None) or 0
        if status in (401, 403):
            return "Check OPENAI_API_KEY."
        if status in (400, 404):
            return "Check the model's name" + ("." if self.chat else ", or end endpoint in /chat/completions.")
        if 300 <= status < 400:
            return "Redirects are not followed: give the final address."
        return "The replies so far are cached, so running the same command again resumes from here."


def _without(settings: dict[str, Any], name: str) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key != name}


def _open_cache() -> sqlite3.Connection:
    """Open the database of cached replies. It holds the digests of prompts, and never their text."""
    path = cache_folder() / "replies.sqlite"
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        cache = sqlite3.connect(path, timeout=60, isolation_level=None)
        cache.executescript(
            "PRAGMA synchronous = OFF; CREATE TABLE IF NOT EXISTS replies (digest TEXT PRIMARY KEY, reply TEXT)"
        )
    except sqlite3.Error as error:
        raise JaxpromptError(f"The cache of replies, {path}, cannot be opened ({error}). Move or delete it.") from None
    return cache
