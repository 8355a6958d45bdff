"""The fix by hand on each page works: it is applied to the page's example, which then runs with the package off."""

import re
import shutil

import pytest
import torch

import dtype_autofix
from dtype_autofix.advice import lines, pages
from dtype_autofix.core import gates, registry
from helpers import ROOT, has, passes, run_code, run_in_forks, shows_its_fault, stands

WITHOUT_CODE = {
    *("deepspeed_bloom_mask", "deepspeed_zero_nonfinite"),  # The fix is another release, which `nox -s gates` runs.
    *("mps_dtypes", "gpu_without_bfloat16", "flash_attention_float32", "nms_on_bfloat16"),  # They need other hardware.
    *("bce_under_autocast", "batch_norm_weights"),  # Only CUDA raises these. tests/cuda runs their fixes.
    *("deepspeed_auto_cast", "deepspeed_fp32_buffers", "collective_dtypes"),  # They are about a job's set-up.
}
RELEASES = {"fused_encoder_under_autocast": ">=2.3,<2.5", "float16_overflow": ">=2.1", "float8_arithmetic": ">=2.2"}
RELEASES |= {"optimizer_state_dtypes": ">=2.4", "fully_shard_dtypes": ">=2.6", "checkpoint_under_autocast": ">=2.5"}
WITH_CODE = {name: advice for name, advice in pages.all_advice().items() if name not in WITHOUT_CODE}
TOPICS = [name for name in WITH_CODE if name not in registry.patches()]


def hunks_of(name):
    """Each is the code before the fix and after it, as lists of lines."""
    fix = (WITH_CODE[name].folder / "README.md").read_text().partition("## Fix by hand")[2]
    hunks = re.search(r"```diff\n(.*?)\n```", fix, re.DOTALL)[1].split("\n\n")
    return [[[line[1:] for line in hunk.splitlines() if line[0] != sign] for sign in "+-"] for hunk in hunks]


def fixed(name):
    if name in TOPICS:
        return "\n".join(["import torch", *hunks_of(name)[0][1]])
    code = (WITH_CODE[name].folder / "reproduce.py").read_text()
    for (old,), new in hunks_of(name):
        (indent,) = re.findall(rf"^( *){re.escape(old)}$", code, re.MULTILINE)
        code = code.replace(f"\n{indent}{old}\n", "\n" + "".join(f"{indent}{line}\n" for line in new))
    return code


def runs_here(name):
    patch = registry.patches().get(name)
    return (
        gates.version_gate(patch).is_open and shows_its_fault(name) if patch else has("torch", RELEASES.get(name, ""))
    )


@pytest.mark.slow
def test_each_fix_by_hand_works_with_the_package_off(tmp_path):
    scripts = [tmp_path / f"{name}.py" for name in WITH_CODE if runs_here(name)]
    for script in scripts:
        script.write_text(fixed(script.stem))
    runs = run_in_forks(scripts, DTYPE_AUTOFIX="off", GLOO_SOCKET_IFNAME="lo")
    assert len(runs) > 20 and [run.stderr for run in runs if not run.passed] == []


@pytest.mark.parametrize("name", TOPICS)
def test_the_example_of_a_topic_fails_and_leads_to_its_page(name, monkeypatch):
    if not runs_here(name):
        pytest.skip("this torch does not have the fault")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    with stands() as caught:
        exec("\n".join(["import torch", *hunks_of(name)[0][0]]), {})
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
    assert lines.advice_for(caught.value)[-1].endswith(f"explain {name}")


@pytest.mark.slow
def test_the_example_for_authors_works_and_is_asked_at_every_call(tmp_path):
    shutil.copytree(dtype_autofix.__path__[0], package := tmp_path / "dtype_autofix")
    for path, code in re.findall(r"```python\n# (\S+)\n(.*?)```", (ROOT / "docs/adding-a-patch.md").read_text(), re.S):
        (package / path).parent.mkdir(exist_ok=True)
        (package / path).write_text(code)
    code = """
        import torch
        from concurrent.futures import ThreadPoolExecutor
        @torch.no_grad()
        def pick(*index): return torch.gather(torch.arange(3), 0, torch.tensor(index)).tolist()
        for index in [(1.5, 2.9), (1.0, 2.0)] * 2:
            outcome = ThreadPoolExecutor().submit(pick, *index)  # A handler would get every error.
            print(outcome.exception().__notes__[0].rpartition(": ")[2] if outcome.exception() else outcome.result())
    """
    done = passes(run_code(code, PYTHONPATH=tmp_path))
    assert done.stdout.splitlines() == ["an index has a fraction.", "[1, 2]"] * 2
    assert done.stderr.count("torch_whole_indices at") == 1
