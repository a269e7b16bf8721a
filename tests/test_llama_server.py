"""The API scorer beside the same model run here. JAXPROMPT_LLAMA_SERVER names llama.cpp's `llama-server`."""

import json
import os
import socket
import subprocess
import time
import urllib.request

import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxprompt import PromptClassifier, models

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TENSORS = {"attention.query": "attn_q", "attention.key": "attn_k", "attention.value": "attn_v"}
TENSORS |= {"attention.output": "attn_output", "attention_norm": "attn_norm", "mlp_norm": "ffn_norm"}
TENSORS |= {"expand": "ffn_up", "gate": "ffn_gate", "contract": "ffn_down"}


def write_gguf(path):
    """In float32. llama.cpp rotates neighbouring pairs, where transformers rotates the two halves of a head."""
    import gguf

    backbone = models.read_backbone(models.locate(MODEL))
    config, writer = backbone.config, gguf.GGUFWriter(path, "llama")
    vocabulary = json.loads((backbone.source.tokenizer_folder() / "tokenizer.json").read_bytes())["model"]
    for name, value in {
        "context_length": 512,
        "embedding_length": config.width,
        "block_count": config.depth,
        "feed_forward_length": config.mlp_width,
        "head_count": config.heads,
        "head_count_kv": config.key_heads,
        "layer_norm_rms_eps": config.epsilon,
        "rope_freq_base": config.rotary_base,
        "tokenizer_model": "gpt2",
        "tokenizer_pre": "smollm",
        "token_list": sorted(vocabulary["vocab"], key=vocabulary["vocab"].get),
        "token_merges": [pair if isinstance(pair, str) else " ".join(pair) for pair in vocabulary["merges"]],
        "bos_token_id": 1,
        "eos_token_id": 2,
        "add_bos_token": False,
    }.items():
        getattr(writer, f"add_{name}")(value)
    writer.add_tensor("token_embd.weight", np.asarray(backbone.params["embeddings.words"]))
    writer.add_tensor("output_norm.weight", np.asarray(backbone.params[f"layers.{config.depth - 1}.final_norm.weight"]))
    for layer in range(config.depth):
        for ours, theirs in TENSORS.items():
            array = np.asarray(backbone.params[f"layers.{layer}.{ours}.weight"])
            if theirs in ("attn_q", "attn_k"):
                array = array.reshape(-1, 2, config.head_size // 2, config.width).swapaxes(1, 2).reshape(array.shape)
            writer.add_tensor(f"blk.{layer}.{theirs}.weight", array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def is_ready(url):
    try:
        return urllib.request.urlopen(f"{url}/health").status == 200
    except OSError:
        return False


@pytest.mark.real
@pytest.mark.skipif("JAXPROMPT_LLAMA_SERVER" not in os.environ, reason="JAXPROMPT_LLAMA_SERVER is not set")
def test_a_real_server_agrees_with_the_local_model(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxprompt.predictors.endpoint.cache_folder", lambda: tmp_path)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    write_gguf(tmp_path / "model.gguf")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url, texts = (
        f"http://127.0.0.1:{port}",
        ["A joy from start to finish.", "Dull and far too long.", "It has its moments."],
    )

    def probabilities(**options):
        prompt = {"template": "Review: {text}\nSentiment: {mask}", "words": {0: "negative", 1: "positive"}}
        classifier = PromptClassifier(
            MODEL, method=["in-context", "calibrate"], precision="float32", **prompt, **options
        )
        return classifier.fit(["I hated it.", "I loved it.", "A mess.", "A triumph."], [0, 1, 0, 1]).predict_proba(
            texts
        )

    command = [
        os.environ["JAXPROMPT_LLAMA_SERVER"],
        "-m",
        tmp_path / "model.gguf",
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
    ]
    with subprocess.Popen([*command, "--threads", "1", "-ctk", "f32", "-ctv", "f32", "-fa", "off"]) as server:
        try:
            while server.poll() is None and not is_ready(url):
                time.sleep(0.2)
            served = probabilities(endpoint=f"{url}/v1")
        finally:
            server.kill()
    local = probabilities()
    print(f"Largest difference: {np.abs(served - local).max():.1e}")
    assert_allclose(served, local, atol=1e-3)
    assert_allclose(probabilities(endpoint=f"{url}/v1"), served)  # the server is gone, so these are all from the cache
