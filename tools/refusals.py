"""Gives torch's own samples a wrong dtype, and compares each refused call's repair with the call corrected by hand.

What is left is listed with the builtin that refused it, so a run on a new torch shows which rows the tables lack.
"""

import argparse
import contextlib
import itertools
import logging
import random
import sys
import warnings
from collections import Counter, defaultdict

import torch
from torch.utils._pytree import tree_flatten

from dtype_autofix.intercept import targets
from inputs import faulty_calls

BAR = 0.93
EXACT, CLOSE, LEFT, WRONG = "bit for bit", "within rounding", "left", "WRONG"


@contextlib.contextmanager
def rules_taken_off():
    rules = {target: list(target.rules) for target in targets.by_wrapper.values()}
    for target in rules:
        target.set_rules([])
    yield
    for target, its_rules in rules.items():
        target.set_rules(its_rules)


def observe(run):
    """The outputs and the gradients of a run, and last the next random number, or the run's error."""
    torch.manual_seed(0)
    try:
        output, leaves = run()
        outputs = [leaf for leaf in tree_flatten(output)[0] if isinstance(leaf, torch.Tensor)]
        outputs = [torch.view_as_real(each.resolve_conj()) if each.is_complex() else each for each in outputs]
        # Weights that every dtype holds, and that differ, since many outputs have a constant sum.
        losses = [
            (each.flatten().double() * (torch.arange(each.numel(), device=each.device) % 3 + 1)).sum()
            for each in outputs
            if each.requires_grad
        ]
        leaves = [leaf for leaf in leaves if leaf.requires_grad]
        gradients = torch.autograd.grad(sum(losses), leaves, allow_unused=True) if losses and leaves else ()
        draw = torch.rand(1, device="cuda" if torch.cuda.is_initialized() else "cpu")
        return [each.detach().to_dense() for each in (*outputs, *gradients, draw) if each is not None]
    except Exception as error:
        return error


def culprit(run):
    raised = []
    sys.setprofile(lambda frame, event, function: raised.append(function) if event == "c_exception" else None)
    observe(run)
    sys.setprofile(None)
    builtins = [each for each in raised if each.__name__ not in ("next", "getattr", "hasattr", "throw")]
    return f"{builtins[0].__module__ or 'Tensor'}.{builtins[0].__name__}" if builtins else "Python"


def compare(got, want, half):
    (*got, our_draw), (*want, their_draw) = got, want
    if (
        our_draw != their_draw
        or len(got) != len(want)
        or any(ours.shape != theirs.shape for ours, theirs in zip(got, want))
    ):
        return WRONG
    pairs = [(ours.double(), theirs.to(ours.dtype).double()) for ours, theirs in zip(got, want)]
    if any(not torch.equal(ours.isfinite(), theirs.isfinite()) for ours, theirs in pairs):
        return WRONG
    pairs = [[each.nan_to_num(0, 0, 0) for each in pair] for pair in pairs]
    if all(torch.equal(*pair) for pair in pairs):
        return EXACT
    # A sum that cancels is judged against the size of all the results, not its own.
    size = max(theirs.norm() for _, theirs in pairs)
    bound = 8 * torch.finfo(half).eps
    return (
        CLOSE
        if all((ours - theirs).norm() <= bound * max(theirs.norm(), size / 8) for ours, theirs in pairs)
        else WRONG
    )


def judge(calls):
    """Yields a verdict for each call that torch refuses and that can be corrected by hand."""
    refused = []
    with rules_taken_off():
        for call in calls:
            if isinstance(observe(call.written), Exception):
                by_hand = [each for each in map(observe, call.by_hand) if not isinstance(each, Exception)]
                refused += [(call, by_hand)] if by_hand else []
    for call, by_hand in refused:
        if isinstance(got := observe(call.written), Exception):
            yield call, LEFT, f"{culprit(call.written)}: {str(got).splitlines()[0][:90]}"
        else:
            verdicts = [compare(got, want, call.narrowest) for want in by_hand]
            yield call, min(verdicts, key=[EXACT, CLOSE, WRONG].index), ""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sample", type=int, help="take this many entries of each kind, and not all")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", nargs="+", default=[], metavar="ENTRY", help="such as layer/nn.GRU or op/lerp")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.getLogger("dtype_autofix").setLevel(logging.ERROR)
    tallies = defaultdict(Counter)
    for kind, entries in ("layers", faulty_calls.layers()), ("operators", faulty_calls.operators()):
        names = sorted(name for name in entries if name in args.only or not args.only)
        for name in random.Random(args.seed).sample(names, min(args.sample, len(names))) if args.sample else names:
            verdicts = list(judge(entries[name](args.device)))
            tallies[kind].update(verdict for _, verdict, _ in verdicts)
            failures = sorted((verdict, why, call.fault) for call, verdict, why in verdicts if verdict in (LEFT, WRONG))
            for (verdict, why), group in itertools.groupby(failures, key=lambda failure: failure[:2]):
                print(f"{verdict}: {name} ({'; '.join(sorted({fault for *_, fault in group}))}) {why}", flush=True)
    for kind, tally in tallies.items():
        print(
            f"{kind}: {sum(tally.values())} refused;", ", ".join(f"{tally[v]} {v}" for v in (EXACT, CLOSE, LEFT, WRONG))
        )
    total = sum(tallies.values(), Counter())
    share = (total[EXACT] + total[CLOSE]) / max(sum(total.values()), 1)
    print(f"torch {torch.__version__}, {args.device}: {share:.1%} repaired")
    return int(bool(total[WRONG] or tallies["layers"][LEFT] or share < BAR))


if __name__ == "__main__":
    sys.exit(main())
