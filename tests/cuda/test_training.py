import socket
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, Trainer, TrainingArguments

from helpers import needs, run_script, toy_llama

pytestmark = [pytest.mark.current_stack, pytest.mark.cuda]
HERE = Path(__file__).parent
ROWS = [{"input_ids": ids, "labels": ids} for ids in torch.randint(1, 64, (8, 8), generator=torch.Generator()).tolist()]
QUIET = {"save_strategy": "no", "report_to": [], "disable_tqdm": True}


@pytest.fixture(autouse=True)
def fresh_accelerator():
    from accelerate.state import AcceleratorState

    yield
    AcceleratorState._reset_state(True)


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
def test_trainers_fp16_flag_on_half_weights(half, tmp_path, notices):
    def movement(dtype):
        model = toy_llama(initializer_range=0.1).to(half).to(dtype)
        start = model.lm_head.weight.detach().float().clone()
        args = TrainingArguments(tmp_path, fp16=True, max_steps=12, learning_rate=1e-5, **QUIET)
        Trainer(model, args, train_dataset=ROWS).train()
        return model.lm_head.weight.detach().float().cpu() - start

    got, want = movement(half), movement(torch.float32)
    assert (got - want).norm() < 0.15 * want.norm() and "torch_grad_scaler" in notices[0]


def test_gradients_that_the_scaler_had_unscaled_before_it_met_bfloat16_are_not_unscaled_twice():
    weights = [
        torch.ones(2, dtype=dtype, device="cuda", requires_grad=True) for dtype in (torch.float32, torch.bfloat16)
    ]
    scaler = torch.amp.GradScaler("cuda", init_scale=8.0)
    scaler.scale(sum(weight.float().sum() for weight in weights)).backward()
    scaler.unscale_(torch.optim.SGD(weights, lr=1))
    assert [weight.grad.tolist() for weight in weights] == [[1, 1], [1, 1]]


@pytest.mark.patch("torch_fsdp_4bit")
def test_qlora_with_trainer_and_fsdp(tmp_path, monkeypatch):
    from peft import LoraConfig, get_peft_model

    with socket.create_server(("127.0.0.1", 0)) as probe:
        variables = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": probe.getsockname()[1], "WORLD_SIZE": 1}
    for name, value in {**variables, "RANK": 0, "LOCAL_RANK": 0, "NCCL_SOCKET_IFNAME": "lo"}.items():
        monkeypatch.setenv(name, str(value))
    toy_llama(hidden_size=64, intermediate_size=128).save_pretrained(tmp_path)

    def losses(**storage):
        fsdp = {"fsdp": True, "fsdp_config": {"version": 1, "use_orig_params": False, "sync_module_states": False}}
        args = TrainingArguments(tmp_path, max_steps=4, learning_rate=1e-2, logging_steps=1, bf16=True, **fsdp, **QUIET)
        config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_compute_dtype=torch.bfloat16, **storage)
        loading = {"dtype": torch.bfloat16, "device_map": {"": args.device}, "attn_implementation": "eager"}
        model = AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config, **loading)
        torch.manual_seed(1)
        model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", r=4, target_modules=["q_proj", "v_proj"]))
        trainer = Trainer(model, args, train_dataset=ROWS)
        trainer.train()
        assert type(trainer.model_wrapped).__name__ == "FullyShardedDataParallel"
        return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]

    want, got = losses(bnb_4bit_quant_storage=torch.bfloat16), losses()
    torch.distributed.destroy_process_group()
    assert len(got) == 4 and got == want


@pytest.mark.slow
@pytest.mark.patch("deepspeed_zero_nonfinite")
def test_zero():
    assert "deepspeed_zero_nonfinite" in run_script(HERE / "script_training.py").stderr


@needs("deepspeed", ">=0.15.2")
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 1e-2), (torch.bfloat16, 8e-2)])
def test_blooms_compiled_kernel_with_a_2d_mask(dtype, tolerance, notices):
    from deepspeed.ops.transformer.inference import config, ds_attention
    from transformers.models.bloom.modeling_bloom import build_alibi_tensor

    as_bloom_sets_them = {"bigscience_bloom": True, "triangular_masking": False, "invert_mask": False}
    with torch.device("cuda"):
        layer = ds_attention.BloomSelfAttention(
            config.DeepSpeedInferenceConfig(64, heads=4, dtype=dtype, **as_bloom_sets_them)
        )
        keep, qkv = torch.arange(9) >= torch.tensor([[4], [0], [2]]), torch.randn(3, 9, 192, dtype=dtype)
        hidden = ~keep[:, None, None] | torch.ones(9, 9, dtype=torch.bool).triu(1)
    alibi, (query, key, value) = (
        build_alibi_tensor(keep.long(), 4, dtype),
        qkv.float().view(3, 9, 4, 3, 16).permute(3, 0, 2, 1, 4),
    )
    scores = (query @ key.mT / 4 + alibi.view(3, 4, 1, 9)).masked_fill(hidden, -1e30)
    got, *_ = layer.compute_attention(qkv, keep.long(), None, alibi, True, None, None)
    assert (got - (scores.softmax(-1) @ value).transpose(1, 2).flatten(2))[keep].abs().max() < tolerance and notices
