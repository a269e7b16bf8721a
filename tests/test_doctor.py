import subprocess
import sys

import jax.numpy as jnp
import pytest

from jaxprompt.doctor import checks, report
from jaxprompt.models import Config


@pytest.fixture(autouse=True)
def _narrow_model(monkeypatch):
    monkeypatch.setattr(checks, "MODEL", Config(vocabulary=256, width=64, depth=1, heads=2, mlp_width=128))


def test_every_check_passes_on_eight_devices(run, all_devices):
    status, output, _ = run("doctor")
    assert status == 0, output
    assert "8 x cpu" in output and "Sharded training" in output
    assert output.count(" ok ") == len(report.plan())


@pytest.mark.parametrize("kernel", [lambda query, *_, **__: jnp.zeros_like(query), lambda *_, **__: 1 / 0])
def test_a_broken_kernel_fails_its_own_check_only(kernel, run, monkeypatch):
    plan = {name: check for name, check in report.plan().items() if name in ("Fused attention", "Nearest neighbours")}
    monkeypatch.setattr(report, "plan", lambda: plan)
    # The config is part of the compilation key, so this one cannot reuse a program with another kernel.
    monkeypatch.setattr(checks, "MODEL", Config(id(kernel) % 997 + 300, width=64, depth=2, heads=2, mlp_width=128))
    monkeypatch.setattr("jax.nn.dot_product_attention", kernel)
    status, output, _ = run("doctor")
    assert status == 1
    assert "These checks failed: Fused attention." in output


def test_it_needs_no_library_for_files_or_the_command_line():
    missing = "tyro", "clevercsv", "openpyxl", "chardet", "xlsxwriter", "py3langid"
    code = f"import sys; sys.modules.update(dict.fromkeys({missing})); import jaxprompt.doctor.report"
    subprocess.run([sys.executable, "-c", code], check=True)
