"""The page stands alone, keeps the user's text as text, and leaves a notebook's styles alone."""

import re
import sys
from html.parser import HTMLParser

import pytest
import torch
from torch import nn

import dtype_autofix
from helpers import needs

MARKUP = "<img src=x onerror=alert(1)>"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes.update(dict(attributes))

    def handle_data(self, text):
        self.text += text


@pytest.fixture
def report():
    (model := nn.Sequential()).add_module(MARKUP, nn.Linear(4, 4))
    model[0].weight.data.fill_(1e4)
    with dtype_autofix.diagnose(precision=True) as report:
        model(torch.full((2, 4), 100.0).double()).half().tolist()  # </pre><script>
    return report


def test_the_file_has_each_part_and_loads_nothing(report, tmp_path):
    report.save(path := tmp_path / "REPORT.HTML")
    page = Page(path.read_text(encoding="utf-8"))
    assert {"img", "script", "link"}.isdisjoint(page.tags) and {"src", "href", "onerror"}.isdisjoint(page.attributes)
    for part in "A number overflows at", MARKUP, "# </pre><script>", "Fix:", "65,504", "torch_layer_input", "tolist()":
        assert part in page.text
    assert page.tags[0] == "html" and "svg" in page.tags


def test_in_a_notebook_each_style_is_the_pages_own(report):
    html = report._repr_html_()
    selectors = re.findall(r"([^{},]+)[,{]", re.sub(r"\{.*?\}", "{}", re.search("<style>(.*)</style>", html, re.S)[1]))
    assert len(selectors) > 10 and all(each.strip().startswith(".dtype-autofix") for each in selectors)
    assert "body" not in Page(html).tags


def test_a_thousand_layers_have_a_dot_each_few_labels_and_a_marked_jump():
    class Cancels(nn.Module):
        def forward(self, x):
            return (x + 50) - 50

    model = nn.Sequential(*(Cancels() if number == 700 else nn.Identity() for number in range(1000)))
    with dtype_autofix.diagnose(precision=True) as report:
        model(torch.randn(256).bfloat16())
    page = Page(report._repr_html_())
    assert page.tags.count("circle") > 2000 and page.tags.count("text") < 100
    assert "The steepest jump is in layer 700" in page.text


def test_a_healthy_run_without_layers():
    with dtype_autofix.diagnose() as report:
        torch.ones(1)
    page = Page(report._repr_html_())
    assert "No findings" in page.text and "svg" not in page.tags


@pytest.mark.slow
@needs("ipykernel")
def test_the_magic_in_a_real_kernel(tmp_path, short_folder, monkeypatch):
    from jupyter_client import KernelManager

    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    manager = KernelManager(transport="ipc", ip=str(short_folder / "kernel"))
    manager.kernel_spec.argv[0] = sys.executable
    manager.start_kernel()

    def run(cell):
        shown = []
        reply = client.execute_interactive(
            cell, timeout=120, output_hook=lambda m: shown.append(m["content"].get("data", {}))
        )
        return reply["content"]["status"], Page("".join(each.get("text/html", "") for each in shown)).text, shown

    try:
        (client := manager.client()).start_channels()
        client.wait_for_ready(60)
        run("%load_ext dtype_autofix")
        cell = "%%diagnose --precision\n\nimport torch\n"
        cell += "rest = (1 - torch.full((64,), 0.999).bfloat16()).tolist()\nlen(rest)"
        for number in 2, 3:
            status, page, shown = run(cell)
            assert status == "ok" and f"Precision is lost at Cell In[{number}], line 4" in page
            assert "4  rest = (1 - torch" in page and {"text/plain": "64"} in shown and "Not watched" not in page
        status, page, _ = run("%%diagnose\ntorch.tensor([7e4]).half().tolist()\n1 / len(rest[64:])")
        assert status == "error" and "A number overflows" in page
        assert run("%%diagnose --precise\n1")[:2] == ("error", "")
        client.stop_channels()
    finally:
        manager.shutdown_kernel(now=True)
