"""One cell of the wide benchmark in PyTorch, PEFT or ONNX Runtime.

Each is tuned: batches sorted by length, dynamic padding, fused AdamW, and the head for the label words alone.
PyTorch uses bfloat16 where the machine has it. ONNX Runtime has no bfloat16 products for x86.
"""

import json
import os
import sys
import time
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from timing import best_time
from tokenizers import Tokenizer

work, report = json.loads(Path(sys.argv[1]).read_text()), {}
tokenizer = Tokenizer.from_file(hf_hub_download(work["model"], "tokenizer.json"))
word_ids = [tokenizer.encode(f" {word}", add_special_tokens=False).ids[0] for word in work["words"]]
graph = Path(work["folder"]) / f"{work['model'].replace('/', '-')}-{len(word_ids)}.onnx"
method = work.get("options", {}).get("method")
TOKENS_PER_BATCH, PAD = 512, 1


def encode(texts: list[str]) -> list[list[int]]:
    template = "{text}" if method == "finetune" else work["template"]
    return [own.ids for own in tokenizer.encode_batch([template.format(text=text, mask="<mask>") for text in texts])]


def padded(rows: list[list[int]]) -> dict[str, np.ndarray]:
    ids = np.array([row + [PAD] * (max(map(len, rows)) - len(row)) for row in rows])
    output_positions = (ids == tokenizer.token_to_id("<mask>")).argmax(axis=1)
    return {"ids": ids, "real": (ids != PAD).astype(np.int64), "reads": output_positions}


def torch_model(attention: str = "sdpa"):
    import torch
    from transformers import RobertaForMaskedLM

    class Cloze(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            whole = RobertaForMaskedLM.from_pretrained(work["model"], attn_implementation=attention)
            head, self.body = whole.lm_head, whole.roberta
            words = torch.nn.Linear(head.dense.in_features, len(word_ids))
            words.weight.data, words.bias.data = head.decoder.weight.data[word_ids], head.bias.data[word_ids]
            own = [] if method == "finetune" else [head.dense, torch.nn.GELU(), head.layer_norm]
            self.head = torch.nn.Sequential(*own, words)

        def forward(self, ids, real, output_positions):
            hidden = self.body(input_ids=ids, attention_mask=real).last_hidden_state[:, -ids.shape[1] :]
            return self.head(hidden.gather(1, output_positions[:, None, None].expand(-1, 1, hidden.shape[2]))[:, 0])

    return Cloze().eval()


def export() -> None:
    import onnx
    import torch
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.transformers.optimizer import optimize_model

    inputs = {name: torch.tensor(array) for name, array in padded(encode(["a fun ride", "dull"])).items()}
    axes = {"ids": [0, 1], "real": [0, 1], "reads": [0]}
    model = torch_model("eager")
    torch.onnx.export(model, (*inputs.values(),), graph, input_names=list(inputs), dynamic_axes=axes, dynamo=False)
    config = model.body.config
    optimize_model(str(graph), "bert", config.num_attention_heads, config.hidden_size, opt_level=0).save_model_to_file(
        str(graph)
    )
    if len(word_ids) == 4 and work["model"].endswith("/roberta-base"):
        # Without reduce_range, its sums saturate on a CPU that lacks VNNI.
        options = {"per_channel": True, "reduce_range": True, "extra_options": {"DefaultTensorType": 1}}
        options["nodes_to_exclude"] = [node.name for node in onnx.load(graph).graph.node if "/head/" in node.name]
        quantize_dynamic(graph, graph.with_suffix(".int8"), op_types_to_quantize=["MatMul", "Attention"], **options)


def predictor():
    if work["system"] == "onnx":
        import onnxruntime

        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads = len(os.sched_getaffinity(0))
        path = graph.with_suffix(".int8") if work["precision"] == "int8" else graph
        runner = onnxruntime.InferenceSession(path, settings)
        return lambda inputs: runner.run(None, inputs)[0]
    import torch

    model = torch_model().to(getattr(torch, work["native"]))
    return torch.inference_mode()(lambda inputs: model(*map(torch.tensor, inputs.values())).float().numpy())


def predict(logits, texts: list[str]) -> list[list[float]]:
    rows, found = encode(texts), np.zeros((len(texts), len(word_ids)))
    order = sorted(range(len(rows)), key=lambda at: -len(rows[at]))
    while order:
        size = max(1, TOKENS_PER_BATCH // len(rows[order[0]]))
        found[order[:size]], order = np.exp(logits(padded([rows[at] for at in order[:size]]))), order[size:]
    return (found / found.sum(axis=1, keepdims=True)).tolist()


def fit() -> float:
    """As jaxprompt's short recipe: the top six layers, or else a prompt of the same length."""
    import peft
    import torch

    began, model = time.perf_counter(), torch_model().requires_grad_(False)
    prompts = {
        "soft-prompt": lambda **own: peft.PromptTuningConfig(num_virtual_tokens=10, **own),
        "p-tuning": lambda **own: peft.PromptEncoderConfig(
            num_virtual_tokens=6, encoder_reparameterization_type="LSTM", **own
        ),
        "prefix": lambda **own: peft.PrefixTuningConfig(
            num_virtual_tokens=5, prefix_projection=True, encoder_hidden_size=512, **own
        ),
    }
    if method in prompts:
        model.body = peft.get_peft_model(model.body, prompts[method](task_type="FEATURE_EXTRACTION"))
    else:
        for part in (model.body.encoder.layer[6:], model.head):
            part.requires_grad_(True).train()  # frozen layers have no dropout, on either side
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimiser = torch.optim.AdamW(weights, 4e-5, weight_decay=0, fused=True)
    texts, labels = ([row[key] for row in work["train"]] for key in ("text", "label"))
    rows = sorted(zip(encode(texts), labels, strict=True), key=lambda row: len(row[0]))
    for step in range(work["options"]["steps"]):
        ids, labels = zip(*rows[8 * step % len(rows) :][:8], strict=True)
        with torch.autocast("cpu", torch.bfloat16, enabled=work["native"] == "bfloat16"):
            logits = model(*map(torch.tensor, padded(list(ids)).values()))
        torch.nn.functional.cross_entropy(logits.float(), torch.tensor(labels)).backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimiser.step()
        optimiser.zero_grad()
    return time.perf_counter() - began


if sys.argv[2:] == ["export"]:
    export()
elif "train" in work:
    report["fit"], report["refit"] = fit(), fit()
else:
    logits, calls = predictor(), [[text] for text in work["texts"]] if work.get("singly") else [work["texts"]]

    def run() -> None:
        report["found"] = [row for call in calls for row in predict(logits, call)]

    report["predict"] = best_time(run, 0) if work.get("once") else best_time(run, 10, least=2)
print(json.dumps(report))
