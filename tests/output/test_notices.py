"""Where a notice appears, how often, and which line it names."""

import sys

import pytest
import torch

from helpers import needs, passes, run


@pytest.mark.slow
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


@pytest.mark.slow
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


def test_a_module_that_an_installed_package_has_generated_is_not_the_users(notices, tmp_path):
    (file := tmp_path / "generated.py").write_text("def forward(x): return x.new_ones(2, 2).float() @ x\n")
    exec(compile(file.read_text(), str(file), "exec"), generated := {"__name__": "wrapt.generated"})
    generated["forward"](torch.ones(2).double())
    assert f" at {__file__}:" in notices[0] and "generated.py" not in notices[0]
