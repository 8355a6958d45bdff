import json

import numpy as np
import pytest
import torch
import transformers
from transformers import GenerationConfig, LlamaConfig
from transformers.trainer_callback import TrainerState

from helpers import stands


@pytest.fixture(autouse=True)
def default_dtype():
    """A load that raises leaves torch's default dtype changed."""
    yield
    torch.set_default_dtype(torch.float32)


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
