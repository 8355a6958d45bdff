"""A notice names the layer and the operand, and its fix is code for the very call."""

import re
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from helpers import needs, passes, run, toy_llama

FLOATS, HALVES, IDS = torch.ones(2, 2), torch.ones(2, 2).bfloat16(), torch.tensor([0, 1])


def fix_in(notices):
    (notice,) = notices
    return notice.partition("Fix by hand: ")[2]


@needs("transformers", ">=4.32")  # Before that, the norm casts its result and there is no fault.
def test_an_argument_of_the_model(notices):
    model, prompt = toy_llama().bfloat16(), torch.ones(1, 2, 32)
    model(inputs_embeds=prompt, use_cache=False)
    assert "repaired the input of model.layers.0.self_attn.q_proj, float32 -> bfloat16" in notices[0]
    assert fix_in(notices[:1]).startswith("write `model(inputs_embeds=prompt.to(model.dtype), use_cache=False)` in")


def test_a_layer_that_is_called_by_itself(notices):
    head = nn.Linear(2, 2)
    head(HALVES)
    assert "the input of head," in notices[0]
    assert fix_in(notices) == "write `head(HALVES.float())` in place of `head(HALVES)`."


def test_an_argument_that_other_layers_need_is_not_blamed(notices):
    model = nn.Sequential(nn.Linear(2, 2).bfloat16(), nn.Linear(2, 2))
    want = model(HALVES)
    exec(fix_in(notices).removesuffix("."))
    assert torch.equal(model(HALVES), want) and len(notices) == 1 and "of Sequential.1," in notices[0]


def test_an_argument_that_merely_has_the_dtype_is_not_blamed(notices):
    class Timed(nn.Linear):
        def forward(self, timestep):
            return F.linear(timestep.float() * FLOATS, self.weight)

    Timed(2, 2).bfloat16()(torch.tensor([999.0]))
    assert fix_in(notices).startswith(
        "write `F.linear((timestep.float() * FLOATS).to(self.weight.dtype), self.weight)`"
    )


def test_the_weights_of_a_loss(notices):
    criterion = nn.CrossEntropyLoss(torch.ones(2).double())
    criterion(FLOATS, IDS)
    assert fix_in(notices).startswith("write `criterion.float()(FLOATS, IDS)`")


def write():
    target = FLOATS.clone()
    target[IDS] = HALVES


def test_a_write_by_index(notices):
    write()
    assert fix_in(notices) == "write `target[IDS] = HALVES.float()` in place of `target[IDS] = HALVES`."


def quotes_in(notices):
    return re.findall(r"in place of `(.+?)`", " ".join(notices))


def test_each_edit_on_one_line_quotes_an_expression_that_is_unique_once_the_others_are_pasted(notices):
    head = nn.Linear(2, 2)
    head(HALVES) + head(HALVES) * 2
    assert quotes_in(notices) == ["head(HALVES) + head(HALVES) * 2", "head(HALVES) * 2"]


# fmt: off
def test_a_quote_is_a_whole_expression(notices):
    first_scores_of_the_batch, y = FLOATS, IDS
    torch.nn.functional.binary_cross_entropy_with_logits(first_scores_of_the_batch.sum(1), y)
    F.binary_cross_entropy_with_logits(first_scores_of_the_batch.sum(1),
                                       y)
    F.binary_cross_entropy_with_logits(first_scores_of_the_batch.sum(1),
                                       y, reduction="none")
    F.binary_cross_entropy_with_logits(FLOATS[0], torch.minimum(y,
                                                                y))
    long_call, *others = quotes_in(notices)
    assert long_call.startswith("torch.nn.") and long_call.endswith("sum(1), y)")
    assert others == ["y", 'y, reduction="none"']
    assert "change `torch.minimum(y, y)`, which spans several lines, to `torch.minimum(y, y).float()`." in notices[3]
# fmt: on


def test_both_operands_of_a_function_of_numpy_are_named(notices):
    x, y = IDS.bfloat16(), IDS.bfloat16() * 2
    np.corrcoef(x, y)
    assert fix_in(notices).startswith("write `np.corrcoef(x.float(), y.float())`")


def test_labels_that_have_wrapped_around_get_words(notices):
    F.cross_entropy(FLOATS[None], torch.tensor([[0, -100]]).byte())
    assert "`" not in fix_in(notices)


def test_a_missing_kernel_inside_a_model_gets_words(notices):
    nn.Sequential(nn.AvgPool3d(1))(HALVES[None, None])
    assert fix_in(notices).startswith("pass its operands as x.float().")


@pytest.fixture
def short_folder():
    """For sockets, whose paths are limited to about 100 characters."""
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_the_workers_of_a_loader_give_a_notice_once(context, tmp_path, short_folder):
    (script := tmp_path / "train.py").write_text(f"""
import torch
def collate(rows): return torch.ones(2).bfloat16() @ torch.ones(2)
if __name__ == "__main__":
    for epoch in range(2):
        list(torch.utils.data.DataLoader([0], collate_fn=collate, num_workers=1, multiprocessing_context={context!r}))
""")
    assert passes(run(script, TMPDIR=short_folder)).stderr.count("torch_matmul") == 1
    assert not list(short_folder.glob("dtype-autofix*"))


@needs("ipykernel")
def test_a_notebook_in_a_real_kernel(tmp_path, short_folder, monkeypatch):
    from jupyter_client import KernelManager

    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    manager, said = KernelManager(transport="ipc", ip=str(short_folder / "kernel")), []
    manager.kernel_spec.argv[0] = sys.executable
    manager.start_kernel()
    try:
        (client := manager.client()).start_channels()
        client.wait_for_ready(60)
        faulty = "x = torch.ones(2).double()\ntorch.nn.Linear(2, 2)(x)"
        for cell in "import torch", faulty, "1 - x.bool()", faulty:
            client.execute_interactive(
                cell, timeout=120, output_hook=lambda m: said.append(m["content"].get("text", ""))
            )
        client.stop_channels()
    finally:
        manager.shutdown_kernel(now=True)
    assert "at Cell In[2], line 2: repaired" in "".join(said) and "(x.float())`" in "".join(said)
    assert "explain torch_mask_arithmetic" in "".join(said)
    assert "In[2]" not in "".join(said).split("at Cell In[4], line 2: repaired")[1]


@pytest.mark.parametrize("options", [[], pytest.param(["-n", "1"], marks=needs("pytest-xdist"))])
def test_pytest_lists_repairs_and_adds_advice(options, tmp_path):
    (tmp_path / "test_it.py").write_text("""import torch
def head(): torch.nn.Linear(2, 2)(torch.ones(2).double())
def test_first(): head()
def test_second(): head()
def test_healthy(): pass
def test_ids(): torch.nn.Embedding(2, 2)(torch.ones(2))
""")
    (tmp_path / "pytest.ini").touch()  # The project's own settings turn the plugin off.
    output = run("-m", "pytest", "-q", *options, cwd=tmp_path).stdout
    failures, _, summary = output.partition("relied on")
    assert "explain float_token_ids" in failures and summary.count("torch_layer_input") == 2
    assert "test_first" in summary and "test_second" in summary and "test_healthy" not in summary


def test_pytest_says_nothing_of_a_healthy_suite_and_imports_no_torch(tmp_path):
    (tmp_path / "test_it.py").write_text("import sys\ndef test_it(): assert 'torch' not in sys.modules")
    (tmp_path / "pytest.ini").touch()
    assert "autofix" not in passes(run("-m", "pytest", "-q", "-W", "error", cwd=tmp_path)).stdout


def test_a_tensor_that_a_library_turns_into_an_array(notices):
    namespace = {"__name__": "plots"}
    exec(compile("import numpy\ndef plot(title, y): numpy.asarray(y)", "site-packages/plots.py", "exec"), namespace)
    plot = namespace["plot"]
    plot("loss", HALVES[0])
    assert fix_in(notices).startswith('write `plot("loss", HALVES[0].float())`')


def test_a_bias_is_not_blamed_on_the_input(notices):
    layer = nn.Linear(2, 2).bfloat16()
    layer.bias.data = layer.bias.data.float()
    layer(FLOATS)
    assert notices and not any("in place of" in notice for notice in notices)


@needs("torch", ">=2.3")
def test_the_edit_of_a_padding_mask_saturates_it(notices):
    attention, x, padding = nn.MultiheadAttention(2, 1).half(), FLOATS.half(), torch.tensor([0, -1e9])
    attention(x, x, x, key_padding_mask=padding)
    assert "key_padding_mask=padding.clamp(min=torch.finfo(x.dtype).min).to(x.dtype)" in fix_in(notices)


def test_a_module_that_an_installed_package_has_generated_is_not_the_users(notices, tmp_path):
    (file := tmp_path / "generated.py").write_text("def forward(x): return x.new_ones(2, 2).float() @ x\n")
    exec(compile(file.read_text(), str(file), "exec"), generated := {"__name__": "wrapt.generated"})
    generated["forward"](torch.ones(2).double())
    assert f" at {__file__}:" in notices[0] and "generated.py" not in notices[0]
