import pytest
import torch
import torch.nn.functional as F

from helpers import needs, passes, refused, run_code, same, stands, toy_llama

INDEX = torch.tensor([2, 0, 1])
UNSIGNED = [
    pytest.param(getattr(torch, name, None), marks=needs("torch", ">=2.3"), id=name) for name in ("uint16", "uint32")
]


class TestIds:
    @pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, *UNSIGNED])
    @pytest.mark.parametrize(
        "use",
        [
            lambda ids, table: F.embedding(ids, table),
            lambda ids, table: F.embedding(ids, table.clone(), max_norm=1.0),
            lambda ids, table: F.embedding_bag(ids, table),  # Its offsets pass 255.
            lambda ids, table: F.embedding_bag(ids[0], table, torch.zeros(1, dtype=ids.dtype)),
            lambda ids, table: F.one_hot(ids),
            lambda ids, table: table.gather(0, ids[:, :3]),
            lambda ids, table: torch.zeros(5, 100).scatter_(1, ids, 1.0),
            lambda ids, table: table.index_add(0, ids[0], table[:90]),
            lambda ids, table: F.cross_entropy(table.T[None].expand(5, 3, 100).mT, ids[:, :3]),
        ],
    )
    def test_ids_are_widened(self, use, dtype, notices):
        ids, table = torch.randint(100, (5, 90)), torch.randn(100, 3)
        same(use(ids.to(dtype), table), use(ids, table))
        assert "(exact)" in notices[0]

    @pytest.mark.parametrize("dtype", UNSIGNED)
    def test_a_language_model_with_its_ids_as_labels(self, dtype):
        model, ids = toy_llama(), torch.randint(64, (2, 8))
        same(model(ids.to(dtype), labels=ids.to(dtype)).loss, model(ids, labels=ids).loss)

    @pytest.mark.parametrize("dtype", UNSIGNED)
    @pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"do_sample": True, "repetition_penalty": 1.3}])
    def test_generating_from_an_unsigned_prompt(self, dtype, options, notices):
        model, ids = toy_llama(pad_token_id=0).eval(), torch.randint(3, 64, (2, 6))

        def generate(*args, **kwargs):
            torch.manual_seed(0)
            return model.generate(*args, **kwargs, max_new_tokens=6, **options)

        want = generate(ids)
        assert not notices
        same(generate(ids.to(dtype)), want)
        same(generate(input_ids=ids.to(dtype)), want)
        assert "the prompt's ids" in notices[0] and "generate(ids.to(dtype).long())" in notices[0]

    @pytest.mark.slow
    @needs("torch", ">=2.3")
    def test_a_loop_of_ones_own_joins_an_unsigned_prompt_with_its_tokens(self):
        code = """
            import torch
            table = torch.nn.Embedding(9, 9)
            def extend(ids):
                token = table(ids)[:, -1].argmax(-1, keepdim=True)
                return torch.cat((ids, token), dim=1)
            want = extend(prompt := torch.tensor([[1, 2], [3, 4]]))
            for _ in range(2):
                torch.testing.assert_close(extend(prompt.to(torch.uint16)), want)
            torch.testing.assert_close(torch.compile(extend, backend="aot_eager", fullgraph=True)(prompt), want)
            assert torch.cat([prompt.to(torch.uint16)] * 2).dtype is torch.uint16
        """
        assert passes(run_code(code)).stderr.count("torch_narrow_ids at") >= 2
        assert "'indices' to have one of" in run_code(code, DTYPE_AUTOFIX="off").stderr
        with stands(RuntimeError, "Promotion"):
            torch.cat([INDEX.to(torch.uint16), INDEX.short()])

    @needs("torch", ">=2.3")
    def test_a_prompt_that_is_too_narrow_for_its_vocabulary_keeps_its_error(self):
        prompt = torch.tensor([[1, 2]]).to(torch.uint16)
        with stands(RuntimeError, "indices|UInt16") as caught:
            toy_llama(vocab_size=2**16 + 1).generate(prompt, max_new_tokens=1, pad_token_id=0)
        assert "wrapped around" in caught.notes
        with refused("Promotion", "wrapped around"):
            torch.cat([torch.tensor([[128000]]), prompt], 1)

    @needs("torch", ">=2.3")
    def test_labels_that_were_padded_with_minus_100(self):
        labels, logits = torch.tensor([3, 7, -100]), torch.randn(3, 65536)
        same(F.cross_entropy(logits[:, :9], labels.to(torch.uint16)), F.cross_entropy(logits[:, :9], labels))
        with refused("Long", "wraps around"):
            F.cross_entropy(logits, labels.to(torch.uint16))


@pytest.mark.slow
@needs("torch", ">=2.3")
@pytest.mark.parametrize("join", ["cat", "stack"])
def test_unsigned_ids_are_joined_as_a_programs_first_fault(join):
    code = f"""
        import torch
        for dtype in torch.uint16, torch.uint32:
            print(torch.{join}([torch.tensor([50256]).to(dtype), torch.tensor([-100])]).flatten())
    """
    assert passes(run_code(code)).stdout == "tensor([50256,  -100])\n" * 2
