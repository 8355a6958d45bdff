from dtype_autofix.core.registry import Advice

ADVICE = Advice(
    __name__,
    errors=(
        r"Could not set tensor of type [\w:]{1,30}? to a tensor of type",
        r"data set to a tensor that requires gradients must be floating point",
        r"attempting to assign a gradient with dtype",
        r"assigned grad has data of a different type",
    ),
    meaning="a tensor's .data, storage or gradient was set to a tensor of another dtype.",
    by_hand="write the values with weight.data.copy_(values), which casts them. To change the dtype, call model.to().",
    fixes={r"gradient with dtype | assigned grad": "cast it first: weight.grad = gradient.to(weight.dtype)."},
    left_alone="the program may mean to change the values or the dtype, and the two need different code.",
    keywords="data set grad",
)
