"""The scorer for OpenAI-compatible servers, against a mock on loopback."""

import json
import math
import pickle
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from conftest import LABELS, TEMPLATE, TEXTS, TINY, WORDS
from numpy.testing import assert_allclose

from jaxprompt import JaxpromptError, PromptClassifier
from jaxprompt.methods import CoTrain

pytest.importorskip("openai")
KEY = "key-for-the-mock"


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        prompt = body.get("prompt", None) or body.get("messages", [{"content": ""}])[0]["content"]
        with server.lock:
            server.requests.append(body | {"path": self.path, "text": prompt, "at": time.monotonic()})
            server.open += 1
            server.most_open = max(server.most_open, server.open)
        time.sleep(server.delay)
        status, headers, reply = server.fault(server.requests[-1]) or (200, {}, self.reply(server.tokens(prompt)))
        with server.lock:
            server.open -= 1
        self.send_response(status)
        for name, value in (headers | {"Content-Type": "application/json"}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    def reply(self, tokens):
        scores = {token: math.log(share) if share else -9999 for token, share in tokens.items()}
        listed = [{"token": token.strip(), "logprob": score} for token, score in scores.items()]
        chat = "chat" in self.path
        return {
            "choices": [{"logprobs": {"content": [{"top_logprobs": listed}]} if chat else {"top_logprobs": [scores]}}]
        }

    def log_message(self, *arguments):
        pass


def by_colour(prompt):
    text = prompt.rpartition("\n")[2]
    return {" terrible": 0.6 if "red" in text else 0.1, " great": 0.6 if "blue" in text else 0.2, " so": 0.05}


@pytest.fixture
def server(monkeypatch, tmp_path):
    monkeypatch.setattr("jaxprompt.predictors.endpoint.cache_folder", lambda: tmp_path / "cache")
    monkeypatch.setattr("jaxprompt.strategies.cotrain.strategy.cache_folder", lambda: tmp_path / "cache")
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        vars(server).update(requests=[], open=0, most_open=0, delay=0, lock=threading.Lock(), tokens=by_colour)
        server.fault, server.url = lambda request: None, f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def remote(server, path="", **options):
    return PromptClassifier(
        "big", **{"template": TEMPLATE, "words": WORDS, "verbose": False} | options, endpoint=server.url + path
    )


@pytest.mark.parametrize("path", ["", "/completions", "/chat/completions"])
def test_probabilities_and_a_second_run_that_sends_nothing(server, path, tmp_path):
    for _ in range(2):
        assert_allclose(
            remote(server, path).predict_proba(["red", "blue", "red"]), [[0.75, 0.25], [1 / 7, 6 / 7], [0.75, 0.25]]
        )
        assert sorted(request["text"] for request in server.requests) == ["blue It was", "red It was"]
    assert server.requests[0]["path"] == "/v1" + (path or "/completions")
    assert b"It was" not in (tmp_path / "cache/replies.sqlite").read_bytes()


def test_requests_are_bounded(server):
    server.delay = 0.05
    remote(server, concurrency=3).predict([f"red {at}" for at in range(12)])
    assert server.most_open == 3


def test_a_rate_limit_is_waited_out(server):
    server.fault = lambda request: len(server.requests) == 1 and (429, {"Retry-After": "1"}, {})
    assert remote(server).predict(["red"]) == ["negative"]
    assert server.requests[1]["at"] - server.requests[0]["at"] >= 1


def test_a_server_that_lists_only_five_tokens(server):
    server.fault = lambda request: (
        request["logprobs"] > 5 and (400, {}, {"error": {"message": "logprobs is at most 5"}})
    )
    classifier = remote(server, concurrency=1)
    assert list(classifier.predict(["red", "blue"])) == ["negative", "positive"]
    assert [request["logprobs"] for request in server.requests] == [20, 5, 5]
    classifier.predict(["red again"])
    assert [request["logprobs"] for request in server.requests[3:]] == [5]


def test_a_failure_loses_no_reply_and_shows_no_key(server):
    server.fault = lambda request: "blue" in request["text"] and (401, {}, {"error": {"message": f"{KEY} is wrong"}})
    with pytest.raises(JaxpromptError, match="Check OPENAI_API_KEY") as error:
        remote(server, concurrency=1).predict(["red", "blue"])
    assert KEY not in str(error.value)
    server.fault = lambda request: None
    remote(server).predict(["red", "blue"])
    assert [request["text"] for request in server.requests].count("red It was") == 1


def test_texts_go_to_the_current_endpoint_and_to_no_proxy(server, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", server.url)
    monkeypatch.setenv("NO_PROXY", "")
    classifier = remote(server, method="in-context").fit(TEXTS, LABELS)
    classifier.set_params(endpoint=server.url + "/new").predict(["red"])
    assert [request["path"] for request in server.requests] == ["/v1/new/completions"]


def test_one_empty_reply_is_a_warning_and_none_at_all_an_error(server):
    server.tokens = lambda prompt: {} if prompt == "odd It was" else by_colour(prompt)
    with pytest.warns(UserWarning, match="no label word"):
        assert_allclose(remote(server).predict_proba([*TEXTS, "odd"])[-1], [0.5, 0.5])
    server.fault = lambda request: (200, {}, {"choices": [{"logprobs": None}]})
    with pytest.raises(JaxpromptError, match="no log-probabilities"):
        remote(server).predict(["new"])


def test_a_redirect_is_not_followed(server):
    server.fault = lambda request: (307, {"Location": f"{server.url}/elsewhere"}, {})
    with pytest.raises(JaxpromptError, match="Redirects are not followed"):
        remote(server).predict(["red"])
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    ("tokens", "missing"), [({" great": 0.5, " so": 0.1, " terrible": 0}, 0.1), ({" great": 0.5, " so": 0.48}, 0.02)]
)
def test_a_missing_word_gets_the_most_that_it_could_have(server, tokens, missing):
    server.tokens = lambda prompt: tokens
    assert_allclose(remote(server).predict_proba(["a"]), np.array([[missing, 0.5]]) / (0.5 + missing))


@pytest.mark.parametrize(
    ("tokens", "message"),
    [
        ({" great": 0.4, " terr": 0.5}, "Use its start, 'terr'"),
        ({" The": 0.9}, "any of the label words.*The"),
        ({}, "It answers: nothing"),
        ({"<think>": 1.0, " great": 1e-8, " terrible": 1e-10}, "almost no probability.*<think>"),
    ],
)
def test_replies_that_cannot_be_scored(server, tokens, message):
    server.tokens = lambda prompt: tokens
    with pytest.raises(JaxpromptError, match=message):
        remote(server).predict(TEXTS)


def test_in_context_and_calibration_and_a_folder_that_names_no_address(server, run, train_csv, tmp_path):
    classifier = remote(server, method=["in-context:shots=2,instruction=Sort them.", "calibrate"]).fit(
        ["a", "b"], LABELS[:2]
    )
    assert_allclose(classifier.predict_proba(["red"]), [[6 / 7, 1 / 7]], rtol=1e-5)
    *opening, query = server.requests[0]["text"].split("\n\n")
    assert (sorted(opening), query) == (["Sort them.", "a It was terrible.", "b It was great."], "red It was")
    classifier.save(folder := tmp_path / "model")
    saved = b"".join(path.read_bytes() for path in folder.iterdir())
    assert b"127.0.0.1" not in saved
    assert KEY.encode() not in saved + pickle.dumps(classifier)

    manifest = json.loads((folder / "jaxprompt.json").read_text())
    (folder / "jaxprompt.json").write_text(
        json.dumps(manifest | {"options": manifest["options"] | {"endpoint": server.url}})
    )
    sent = len(server.requests)
    assert "--endpoint" in run("evaluate", train_csv, "--model", folder)[2]
    assert len(server.requests) == sent
    assert (
        json.loads(run("evaluate", train_csv, "--model", folder, "--endpoint", server.url, "--json")[1])["accuracy"]
        == 1
    )


def test_co_training_asks_each_one_shot_prompt_once(server):
    pool = [f"{colour} {at}" for at in range(12) for colour in ("red red", "blue blue")]
    classifier = remote(
        server,
        method=CoTrain(TINY, rounds=1, coverage=1, small_layers=1, small_rate=3e-3, prompts=2),
        precision="float32",
    )
    classifier.fit(["a", "b", "c", "d"], LABELS[:4], unlabeled=pool)
    texts = [request["text"] for request in server.requests]
    assert len(set(texts)) == len(texts) == 2 * (len(pool) + 3)
    assert classifier.prompted_.score(pool, LABELS * 3) == 1
    assert classifier.score(pool, LABELS * 3) > 0.9
    assert len(server.requests) == len(texts)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"endpoint": "http://127.0.0.1:80a/v1"}, "an address such as"),
        ({"endpoint": "localhost:8080"}, "an address such as"),
        ({"endpoint": "http://me:secret@127.0.0.1/v1"}, "OPENAI_API_KEY"),
        ({"method": "supcon"}, "cannot work with a model behind an API"),
        ({"method": None}, "no weights to train"),
        ({"template": "{mask} {text}"}, "after every field"),
        ({"model": None}, "name that the server knows"),
    ],
)
def test_mistakes_send_nothing(server, options, message):
    with pytest.raises(JaxpromptError, match=message):
        remote(server, method="in-context").set_params(**options).fit(TEXTS, LABELS)
    assert not server.requests


def test_a_chat_models_capitals_are_its_label_words(server):
    server.tokens = lambda prompt: {"Terrible": 0.7, "TERRIBLE": 0.1, "Great": 0.2, "great": 1e-8}
    assert_allclose(remote(server, "/chat/completions").predict_proba(["a"]), [[0.8, 0.2]], atol=1e-6)


def test_a_model_that_refuses_max_tokens_and_a_temperature(server):
    def refuse(request):
        names = sorted(request.keys() & {"max_tokens", "temperature"})
        return names and (400, {}, {"error": {"message": f"Unsupported parameter: '{names[0]}'"}})

    server.fault = refuse
    assert list(remote(server, "/chat/completions", concurrency=1).predict(["red", "blue"])) == ["negative", "positive"]
    assert ["max_completion_tokens" in request for request in server.requests] == [False, True, True, True]
