import inspect

import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM

from dtype_autofix.output.notices import forget
from helpers import has, needs, stands, toy_llama

NAME = "dtype" if has("transformers", ">=4.56") else "torch_dtype"


@pytest.fixture(autouse=True)
def default_dtype():
    """A load that raises leaves torch's default dtype changed."""
    yield
    torch.set_default_dtype(torch.float32)


@pytest.fixture
def checkpoint(tmp_path):
    toy_llama().save_pretrained(tmp_path / "base")
    return tmp_path / "base"


class TestNames:
    @pytest.mark.parametrize("keyword", ["dtype", "torch_dtype"])
    @pytest.mark.parametrize("name", ["torch.bfloat16", "bfloat16", torch.bfloat16])
    def test_every_spelling_loads_the_same_model(self, checkpoint, keyword, name):
        want = AutoModelForCausalLM.from_pretrained(checkpoint, **{NAME: torch.bfloat16})
        got = AutoModelForCausalLM.from_pretrained(checkpoint, **{keyword: name})
        torch.testing.assert_close(got.state_dict(), want.state_dict(), rtol=0, atol=0)
        assert str(getattr(got.config, NAME)).removeprefix("torch.") == "bfloat16"
        assert AutoModelForCausalLM.from_config(toy_llama().config, **{keyword: name}).dtype is torch.bfloat16

    @pytest.mark.parametrize("name", ["bfloat16", "auto"])
    def test_a_name_is_announced_only_where_transformers_fails(self, checkpoint, name, notices):
        model_class = type(toy_llama())
        calls = {"from_pretrained": checkpoint, "_from_config": toy_llama().config}
        for method, source in list(calls.items())[: 1 if name == "auto" else 2]:
            try:
                inspect.unwrap(getattr(model_class, method).__func__)(model_class, source, **{NAME: name})
                fails = False
            except (ValueError, AttributeError):
                fails = True
            notices.clear()
            forget()
            getattr(model_class, method)(source, **{NAME: name})
            assert bool(notices) == fails

    def test_a_name_in_the_config_file(self, checkpoint):
        path = checkpoint / "config.json"
        path.write_text(path.read_text().replace('"float32"', '"torch.bfloat16"'))
        assert getattr(transformers.AutoConfig.from_pretrained(checkpoint), NAME) is torch.bfloat16

    def test_the_keyword_with_a_checkpoint_from_a_newer_release(self, checkpoint):
        path = checkpoint / "config.json"
        path.write_text(path.read_text().replace('"torch_dtype"', '"dtype"'))
        assert AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.bfloat16).dtype is torch.bfloat16

    @needs("transformers", "<4.56")
    def test_torch_takes_the_name_that_a_newer_release_saved(self, checkpoint, notices):
        path = checkpoint / "config.json"
        path.write_text(path.read_text().replace('"torch_dtype": "float32"', '"dtype": "bfloat16"'))
        with torch.device("meta"):  # This makes torch list its factories, before they are wrapped.
            torch.empty(1)
        name = transformers.AutoConfig.from_pretrained(checkpoint).dtype
        assert name == "bfloat16" and not notices
        with torch.device("meta"):
            on_meta = torch.nn.Linear(1, 1, dtype=name).weight
        made = [torch.ones(1).to(name), torch.nn.Linear(1, 1).to(name).weight, torch.tensor([1], dtype=name), on_meta]
        torch.set_default_dtype(name)
        assert {tensor.dtype for tensor in [*made, torch.ones(1)]} == {torch.bfloat16} and on_meta.is_meta and notices
        with stands(RuntimeError, match="device"):
            torch.ones(1).to("int8")

    def test_an_unknown_name_keeps_the_error(self, checkpoint):
        with stands((ValueError, AttributeError), match=r"dtype|bf16|is_floating_point"):
            AutoModelForCausalLM.from_pretrained(checkpoint, **{NAME: "bf16"})

    @needs("transformers", "<4.56")
    def test_keywords_that_disagree_keep_the_error(self, checkpoint):
        with stands(TypeError, match="dtype"):
            AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float16, torch_dtype=torch.bfloat16)

    @needs("transformers", "<4.56")
    def test_pipeline(self, checkpoint):
        from tokenizers import Tokenizer, models

        words = Tokenizer(models.WordLevel({"a": 0}, unk_token="a"))
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
        pipeline = transformers.pipeline("text-generation", str(checkpoint), tokenizer=tokenizer, dtype=torch.bfloat16)
        assert pipeline.model.dtype is torch.bfloat16
