from dtype_autofix.authoring import Advice, Patch

PATCH = Patch(
    summary="Clears autocast's stale casts of weights that a step has changed.",
    affected={"torch": ">=2.0"},
    tested={"torch": "2.16.0"},
    targets=("torch",),
    fails_with="did not learn",
    advice=Advice(
        __name__,
        errors=(),
        meaning="autocast keeps its first cast of each weight until the outermost block ends.",
        by_hand="call torch.clear_autocast_cache() after optimizer.step(), or enter autocast inside the loop.",
        left_alone="only the steps of a torch.optim.Optimizer are noticed.",
        keywords="autocast loss stuck constant flat not decreasing learning",
    ),
)
