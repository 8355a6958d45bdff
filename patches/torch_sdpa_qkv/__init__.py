from dtype_autofix.authoring import Advice, Patch

PATCH = Patch(
    summary="Gives attention's query, key and value one dtype.",
    affected={"torch": ">=2.0"},
    tested={"torch": "2.16.0"},
    targets=("torch",),
    fails_with="query, key, and value to have the same dtype",
    advice=Advice(
        __name__,
        errors=(r"Expected query, key, and value to have the same dtype",),
        meaning=(
            "attention got a query, key and value of different dtypes, often from a cache or a rotary embedding "
            "in float32."
        ),
        by_hand="create the cache in the model's dtype, or cast all three with .to(dtype).",
        left_alone=("float16 with bfloat16 has no single reading, and a cast that would make inf is not made."),
        keywords="query key value cache attention kv",
    ),
)
