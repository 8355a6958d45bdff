import copy
import dataclasses
import inspect

import pytest
import torch
from transformers import AutoModelForCausalLM, PreTrainedModel

from helpers import compiled_graphs, has, needs, toy_llama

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
