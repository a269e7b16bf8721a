"""The benchmark's work in PyTorch, tuned: dynamic padding, sorted batches, fused AdamW, the head at the mask only."""

import copy
import json
import sys
import time
from functools import partial
from pathlib import Path

import torch
from timing import best_time
from torch.nn import functional as F
from transformers import RobertaConfig, RobertaForMaskedLM

work = json.loads(Path(sys.argv[1]).read_text())
device = "cuda" if work["accelerated"] else "cpu"
if work["model"]:
    pretrained = RobertaForMaskedLM.from_pretrained(work["model"], attn_implementation="sdpa")
else:
    pretrained = RobertaForMaskedLM(RobertaConfig(vocab_size=50265, max_position_embeddings=514, type_vocab_size=1))
word_ids = torch.tensor(work["word_ids"], device=device)


def padded(rows: list[list[int]]) -> tuple[torch.Tensor, torch.Tensor]:
    width = max(map(len, rows))
    ids = torch.tensor([row + [1] * (width - len(row)) for row in rows], device=device)
    return ids, torch.tensor([row.index(work["mask"]) for row in rows], device=device)


def at_masks(model: RobertaForMaskedLM, ids: torch.Tensor, masks: torch.Tensor) -> torch.Tensor:
    return model.roberta(ids, attention_mask=ids != 1).last_hidden_state[torch.arange(len(ids), device=device), masks]


def word_logits(model: RobertaForMaskedLM, ids: torch.Tensor, masks: torch.Tensor) -> torch.Tensor:
    head = model.lm_head
    features = head.layer_norm(F.gelu(head.dense(at_masks(model, ids, masks))))
    return F.linear(features, head.decoder.weight[word_ids], head.bias[word_ids])


def contrastive_loss(projected: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    features, own = F.normalize(projected.tanh()), torch.eye(len(labels), dtype=torch.bool, device=device)
    log_probs = (features @ features.T / 0.07).masked_fill(own, -1e9).log_softmax(1)
    positive = (labels[:, None] == labels) & ~own
    return -((log_probs * positive).sum(1) / positive.sum(1)).mean()


def descend(loss: torch.Tensor, optimiser: torch.optim.Optimizer) -> None:
    loss.backward()
    torch.nn.utils.clip_grad_norm_(optimiser.param_groups[0]["params"], 1.0)
    optimiser.step()
    optimiser.zero_grad()


def now() -> float:
    if device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def time_training(precision: str, by_length: bool, steps: int, supcon: bool = False) -> tuple[float, float | None]:
    """A step's time, and a whole fit's unless patience ran out first. Only whole epochs count."""
    model = copy.deepcopy(pretrained).to(device).train()
    began = now()
    projection = torch.nn.Linear(768, 768, device=device)
    weights = [*model.parameters(), *projection.parameters()]
    optimiser, second_optimiser = (torch.optim.AdamW(weights, 2e-5, weight_decay=0, fused=True) for _ in range(2))
    size, random, marks = len(work["train"]), torch.Generator().manual_seed(0), []
    for step in range(steps + 1):
        if step % 4 == 0:
            order = (
                sorted(range(size), key=lambda at: len(work["train"][at]))
                if by_length
                else torch.randperm(size, generator=random).tolist()
            )
        chosen = order[step % 4 * 8 :][:8]
        rows, labels = (
            [work["train"][at] for at in chosen],
            torch.tensor([work["labels"][at] for at in chosen], device=device),
        )
        if supcon:
            hidden = at_masks(model, *padded(rows + [work["views"][at] for at in chosen]))
            descend(contrastive_loss(projection(hidden), labels.repeat(2)), second_optimiser)
        with torch.autocast(device, torch.bfloat16, enabled=precision == "bfloat16"):
            logits = word_logits(model, *padded(rows))
        descend(F.cross_entropy(logits.float(), labels), optimiser)
        if (
            step == 0 and device == "cpu" and (first := now() - began) > 20
        ):  # bfloat16 on a CPU without it; warming up changes nothing
            return first, None
        if step == steps - 1:
            fit = now() - began
        if step % 4 == 0:  # step 0 warms up, and each later mark is one epoch on
            marks.append(now())
            if step and step < steps and marks[-1] - began > 50:
                fit = None
                break
    return (marks[-1] - marks[0]) / (4 * (len(marks) - 1)), fit


@torch.inference_mode()
def predict(model: RobertaForMaskedLM, rows: list[list[int]], tokens_per_batch: int) -> torch.Tensor:
    order, outputs, start = sorted(range(len(rows)), key=lambda at: -len(rows[at])), [], 0
    while start < len(rows):
        size = max(1, tokens_per_batch // len(rows[order[start]]))
        outputs.append(word_logits(model, *padded([rows[at] for at in order[start : start + size]])))
        start += size
    return torch.cat(outputs).float().cpu()[torch.tensor(order).argsort()]


results: dict = {
    "system": f"PyTorch {torch.__version__} on {torch.cuda.get_device_name() if device == 'cuda' else 'cpu'}"
}
for precision in ("float32", "bfloat16"):
    cells = results[precision] = {}
    for name, by_length in (("batches sorted by length", True), ("shuffled batches", False)):
        if any(seconds and seconds > 20 for cell, seconds in cells.items() if cell.startswith("step")):
            continue
        cells[f"step, {name}"], cells[f"fit, {name}"] = time_training(precision, by_length, work["steps"])
        if precision == "float32":
            cells[f"SupCon step, {name}"], _ = time_training(precision, by_length, work["supcon_steps"], supcon=True)
    cells["trial-step, one trial at a time"] = cells["step, batches sorted by length"]
    model = copy.deepcopy(pretrained).to(device, getattr(torch, precision)).eval()
    budgets = (8192, 32768) if device == "cuda" else (512, 1024) if precision == "float32" else (512,)
    for name in ("short", "long"):
        cells[f"predict {name}"] = min(best_time(partial(predict, model, work[name], budget), 15) for budget in budgets)
    if precision == "float32":
        results["logits"] = predict(model, work["short"][:16], 512).tolist()
print(json.dumps(results))
