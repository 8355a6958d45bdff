import copy
import dataclasses
import inspect
import json

import numpy as np
import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM, GenerationConfig, LlamaConfig, PreTrainedModel
from transformers.trainer_callback import TrainerState

from dtype_autofix.output.notices import forget
from helpers import compiled_graphs, has, needs, passes, run_code, stands, toy_llama

NAME = "dtype" if has("transformers", ">=4.56") else "torch_dtype"


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture(autouse=True)
def default_dtype():
    """A load that raises leaves torch's default dtype changed."""
    yield
    torch.set_default_dtype(torch.float32)


@pytest.fixture
def checkpoint(tmp_path):
    toy_llama().save_pretrained(tmp_path / "base")
    return tmp_path / "base"


class TestSaving:
    @pytest.fixture
    def model(self):
        model = toy_llama()
        setattr(model.config, NAME, torch.bfloat16)
        return model

    def test_files_are_the_stock_ones_and_saving_alone_is_silent(self, model, tmp_path, notices):
        stock = copy.deepcopy(model)
        inspect.unwrap(PreTrainedModel.save_pretrained)(stock, tmp_path / "stock")
        for _ in range(2):
            model.save_pretrained(tmp_path / "ours")
        model.config.save_pretrained(tmp_path / "ours")
        assert files(tmp_path / "ours") == files(tmp_path / "stock")
        assert not notices

    def test_the_earlier_dtype_is_read_back_also_from_a_copy(self, model, tmp_path, notices):
        model.save_pretrained(tmp_path)
        assert getattr(model.config, NAME) is getattr(copy.deepcopy(model).config, NAME) is torch.bfloat16
        assert len(notices) == 1

    def test_copying_and_comparing_are_no_fault(self, model, tmp_path, notices):
        model.save_pretrained(tmp_path)
        as_saved = copy.copy(model.config)
        setattr(as_saved, NAME, "float32")
        assert copy.deepcopy(model.config) == model.config == as_saved and repr(as_saved) == repr(model.config)
        if dataclasses.is_dataclass(model.config):
            assert dataclasses.asdict(model.config) == dataclasses.asdict(as_saved)
        assert not notices

    def test_a_model_that_was_cast_comes_back_as_it_was_saved(self, checkpoint, tmp_path, notices):
        model = AutoModelForCausalLM.from_pretrained(checkpoint).bfloat16()
        model.save_pretrained(tmp_path)
        loaded = AutoModelForCausalLM.from_pretrained(tmp_path, config=model.config, **{NAME: "auto"})
        assert bool(notices) == has("transformers", "<5")  # Those releases fail on the text.
        assert loaded.dtype is getattr(loaded.config, NAME) is torch.bfloat16

    def test_a_config_without_a_dtype_follows_the_weights(self, tmp_path):
        model = toy_llama()
        for dtype in torch.float32, torch.bfloat16:
            model.to(dtype).save_pretrained(tmp_path)
            assert getattr(model.config, NAME) is dtype

    def test_the_users_own_text_stays_text(self, model, tmp_path):
        model.save_pretrained(tmp_path)
        setattr(model.config, NAME, "float32")
        model.save_pretrained(tmp_path)
        assert getattr(model.config, NAME) == "float32"

    def test_a_save_that_raises_or_writes_nothing(self, model, tmp_path):
        (tmp_path / "config.json").mkdir()
        with pytest.raises(OSError):
            model.save_pretrained(tmp_path)
        assert getattr(model.config, NAME) is torch.bfloat16
        model.save_pretrained(tmp_path / "other", is_main_process=False)
        assert getattr(model.config, NAME) is torch.bfloat16

    @needs("torch", ">=2.4")
    def test_a_compiled_read(self, model, tmp_path):
        model.save_pretrained(tmp_path)
        got, graphs = compiled_graphs(lambda x: x.to(getattr(model.config, NAME)), torch.ones(2))
        assert got.dtype is torch.bfloat16 and len(graphs) == 1


class TestJson:
    def test_config(self, tmp_path, notices):
        config = LlamaConfig()
        config.extra = {"compute": torch.bfloat16, "stored": np.dtype("int8"), "3": np.bool_(1)}
        config.id2label = dict(zip(np.arange(2), "ab"))
        config.means = np.array([[0.5], [2]], dtype="float32")
        config.save_pretrained(tmp_path)
        saved = json.loads((tmp_path / "config.json").read_text())
        assert saved["extra"] == {"compute": "bfloat16", "stored": "int8", "3": True}
        assert saved["id2label"] == {"0": "a", "1": "b"} and saved["means"] == [[0.5], [2]]
        assert isinstance(config.means, np.ndarray) and len(notices) == 1

    def test_generation_config(self, tmp_path):
        GenerationConfig(max_length=np.int64(7)).save_pretrained(tmp_path)
        assert GenerationConfig.from_pretrained(tmp_path).max_length == 7

    def test_trainer_state(self, tmp_path):
        history = [{"grad_norm": torch.tensor(0.5, dtype=torch.bfloat16)}]
        TrainerState(best_metric=np.float32(0.25), log_history=history).save_to_json(tmp_path / "state.json")
        state = TrainerState.load_from_json(tmp_path / "state.json")
        assert state.best_metric == 0.25 and state.log_history == [{"grad_norm": 0.5}]

    def test_a_streamed_file_is_whole(self, tmp_path):
        with open(tmp_path / "metrics.json", "w") as file:
            transformers.trainer_pt_utils.json.dump({"a": 1, "b": np.float32(2)}, file, indent=4)
        assert (tmp_path / "metrics.json").read_text() == json.dumps({"a": 1, "b": 2.0}, indent=4)

    def test_json_itself_and_other_objects_still_raise(self, tmp_path, notices):
        with stands(TypeError):
            json.dumps(np.float32(1))
        with stands(TypeError, "is not JSON") as caught:
            TrainerState(log_history=[np.float32(1), object()]).save_to_json(tmp_path / "state.json")
        assert "type object is not JSON" in caught.notes
        assert not notices and not hasattr(json, "_dtype_autofix_patches")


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


@needs("transformers", ">=5")
def test_importing_transformers_does_not_import_torch():
    code = "import sys, transformers.utils.quantization_config; print('torch' in sys.modules)"
    assert passes(run_code(code)).stdout == run_code(code, DTYPE_AUTOFIX="off").stdout
