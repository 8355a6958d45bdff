from types import ModuleType

from dtype_autofix.core.engine import Change
from dtype_autofix.core.registry import Advice, Patch, Releases
from dtype_autofix.intercept.late import deferred

_FIX = f"{__name__}.fix"


def _changes(torch: ModuleType) -> list[Change]:
    from dtype_autofix.intercept import optimizers

    may_outlive_a_step = deferred(f"{__name__}.cache", "may_outlive_a_step")
    return [*optimizers.before_update(deferred(_FIX, "remember_weights"), when=may_outlive_a_step)]


PATCH = Patch(
    summary="Clears autocast's stale casts of weights that a step has changed.",
    affected={"torch": Releases("2.0")},
    tested={"torch": "2.16.0"},
    targets=("torch",),
    changes=_changes,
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
