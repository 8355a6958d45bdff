"""Where the edits go, and that the edited programs give the repaired ones' results with the package off."""

import re

import pytest

from helpers import needs, passes, run
from support.projects import assert_as_the_comments_say, assert_freed, copy_of, fix, summary_of

pytestmark = pytest.mark.slow


def test_each_kind_of_repair_is_written_at_its_call(tmp_path):
    original = (path := copy_of("at_calls", tmp_path)).read_text()
    done = passes(fix(tmp_path))
    assert_as_the_comments_say(original, path.read_text())
    assert_freed(path, done.stderr)


def test_pasting_the_notices_frees_the_program(tmp_path):
    lines = (path := copy_of("at_calls", tmp_path)).read_text().splitlines(keepends=True)
    done = passes(run(path))
    for own_line, fixes in re.findall(r"^dtype-autofix: \w+ at \S+:(\d+): .*Fix by hand: (.*)", done.stderr, re.M):
        for new, old, other_line in re.findall(r"write `(.+?)` in place of `(.+?)`(?: at \S+:(\d+))?", fixes):
            code, mark, comment = lines[int(other_line or own_line) - 1].partition("  # ")
            assert code.count(old) == 1, (old, code)
            lines[int(other_line or own_line) - 1] = code.replace(old, new) + mark + comment
    path.write_text("".join(lines))
    assert_freed(path, done.stdout)
    assert done.stderr.count("`dtype-autofix fix") == 1


@needs("torch", ">=2.3")
def test_an_edit_goes_as_early_as_is_safe(tmp_path):
    original = (path := copy_of("at_origins", tmp_path)).read_text()
    done = passes(fix(tmp_path))
    assert_as_the_comments_say(original, path.read_text())
    assert_freed(path, done.stderr)
    assert "dropped" not in summary_of(done)


@needs("transformers", ">=4.56")
def test_a_fault_in_a_library_is_mended_at_the_users_call(tmp_path):
    (path := tmp_path / "train.py").write_text("""import numpy as np, torch, transformers as hf
torch.manual_seed(0)
config = hf.LlamaConfig(vocab_size=32, hidden_size=16, intermediate_size=16, num_hidden_layers=2, num_attention_heads=2)
model = hf.LlamaForCausalLM(config).bfloat16()
batch = {"inputs_embeds": torch.FloatTensor(np.random.default_rng(0).normal(size=(1, 4, 16)))}
print("RESULT bfloat16", model(**batch).logits.float().norm().item())
prompt = torch.ShortTensor([[1, 2]]).to(torch.uint16)
print("RESULT int64", model.generate(prompt, max_new_tokens=2, do_sample=False).sum().item())
""")
    done = passes(fix(tmp_path))
    assert 'model(**dict(batch, inputs_embeds=batch["inputs_embeds"].to(model.dtype)))' in path.read_text()
    assert_freed(path, done.stderr)
