from dtype_autofix.authoring import Advice, Patch

PATCH = Patch(
    summary="Reads JAX's bfloat16 arrays as torch's bfloat16, bit for bit.",
    affected={"torch": ">=2.0", "ml_dtypes": ""},
    tested={"torch": "2.13.0", "ml_dtypes": "0.7.0"},
    targets=("torch",),
    fails_with="can't convert np.ndarray",
    advice=Advice(
        __name__,
        errors=(r"can.t convert np.ndarray of type (?: ml_dtypes\. )? bfloat16",),
        meaning="the array has the bfloat16 of ml_dtypes, as JAX makes it, and torch knows only NumPy's own dtypes.",
        by_hand="write torch.from_numpy(array.view(np.int16)).view(torch.bfloat16), which has the same bits.",
        left_alone="only from_numpy, as_tensor, asarray and tensor are repaired.",
        keywords="jax flax ml dtypes numpy array",
    ),
)
