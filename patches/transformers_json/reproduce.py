"""Save Trainer's state after a metric has returned one NumPy value for each class."""

import json
import tempfile
from pathlib import Path

import numpy as np
from transformers.trainer_callback import TrainerState

recall = np.array([0.5, 0.25], dtype="float32")
state = TrainerState(log_history=[{"eval_recall": recall}])
with tempfile.TemporaryDirectory() as folder:
    path = Path(folder, "trainer_state.json")

    state.save_to_json(str(path))

    assert json.loads(path.read_text())["log_history"] == [{"eval_recall": [0.5, 0.25]}]
