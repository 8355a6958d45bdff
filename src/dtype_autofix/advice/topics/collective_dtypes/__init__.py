from dtype_autofix.core.registry import Advice

ADVICE = Advice(
    __name__,
    errors=(r"op\.preamble\.length <= op\.nbytes",),
    meaning="the ranks gave one collective different numbers of bytes, so their dtypes or their shapes differ.",
    by_hand="give the tensor one dtype on every rank, as in total = torch.tensor(float(value), dtype=torch.float32).",
    left_alone="no rank can see the others' dtypes without a collective of its own, which could hang the job.",
    keywords="gloo all reduce gather ranks",
)
