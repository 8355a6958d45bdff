import tempfile

from ranks import on_two_ranks

# isort: split
import deepspeed
import torch
from transformers import Trainer, TrainingArguments

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # Spares a C++ build.


class Model(torch.nn.Linear):
    def forward(self, x, keep):
        return {"loss": (super().forward(x.to(self.weight.dtype)).square() * keep).sum() / keep.sum()}


def train(kept, folder, steps=-1):
    torch.manual_seed(0)
    model, x = Model(8, 4), torch.randn(8)
    zero = {"stage": 2, "reduce_bucket_size": 1000, "offload_optimizer": {"device": "cpu"}}
    config = {"train_micro_batch_size_per_gpu": 1, "zero_force_ds_cpu_optimizer": False, "zero_optimization": zero}
    options = {"lr_scheduler_type": "constant", "save_strategy": "no", "report_to": [], "num_train_epochs": 1}
    options["max_steps"] = steps
    args = TrainingArguments(folder, per_device_train_batch_size=1, deepspeed=config, optim="adamw_torch", **options)
    rows = [{"x": x, "keep": torch.tensor([keep])} for keep in kept]
    trainer = Trainer(model, args, train_dataset=rows)
    trainer.train()
    assert isinstance(trainer.model_wrapped, deepspeed.DeepSpeedEngine)
    return model.weight.detach(), trainer.state.global_step


def work(rank, folder):
    # Some releases give each rank on a CPU all the rows, so the number of steps varies.
    weight, steps = train([1.0] * 5 + [0.0], folder)
    assert torch.equal(weight, train([1.0] * 6, folder, steps - 1)[0])


with tempfile.TemporaryDirectory() as folder:
    on_two_ranks(work, folder)
