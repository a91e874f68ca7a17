"""The examples in the reference pages run, and print what the pages show."""

import re

import pytest
from parity import ROOT, expect_kernels, use_fp32_precision


def extract_examples(page):
    """(code, what it prints) for each block."""
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    blocks = re.findall(r"```python\n(.*?)```(?:\s*```text\n(.*?)```)?", text, re.DOTALL)
    assert blocks
    return blocks


@pytest.mark.parametrize("page", ["api.md", "fusion.md", "host.md", "numerics.md", "training.md"])
def test_examples(page, capsys):
    names = {}
    with use_fp32_precision("tf32"):
        for code, shown in extract_examples(page):
            exec(code, names)
            printed = capsys.readouterr().out
            assert not shown or printed == shown


def test_recipes(device, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    *before, checkpointing = (code for code, _ in extract_examples("recipes.md"))
    exec("".join(before), names)
    assert (tmp_path / "model.onnx").exists()
    assert "aten.convolution" in names["program"].graph_module.code

    def list_convolutions(code):
        with expect_kernels("wgrad") as launches:
            exec(code, names)
        return sum(name.endswith("fprop") for name in launches)

    assert list_convolutions(checkpointing) == 1
    assert list_convolutions(checkpointing.replace('op.namespace == "fastconv"', "False")) == 2
