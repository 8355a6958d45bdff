from dtype_autofix.authoring import Advice, Patch

PATCH = Patch(
    summary="Takes the mean, standard deviation and variance of bools and integers.",
    affected={"torch": ">=2.0"},
    tested={"torch": "2.16.0"},
    targets=("torch",),
    fails_with="could not infer output dtype",
    advice=Advice(
        __name__,
        errors=(
            r"Input dtype must be either a floating point or complex dtype",
            r"(?: std and var | std_mean | var_mean ) only supports? floating point",
            r"nanmean\(\): expected input to have floating point",
        ),
        meaning="torch takes no mean, standard deviation or variance of bools or integers.",
        by_hand="cast first, and keep the result as a float: x.float().mean().",
        left_alone="the call names a dtype, has out=, or is on a tensor subclass.",
        keywords="mean std var accuracy bool long average",
    ),
)
