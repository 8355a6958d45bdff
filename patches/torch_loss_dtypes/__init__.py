from dtype_autofix.authoring import Advice, Patch, wordings

_CLASS_WEIGHTS = rf"(?: cross_entropy | nll_loss ) .{{0,400}}? scalar type {wordings.FLOAT} but found {wordings.FLOAT}"

PATCH = Patch(
    summary="Gives a loss its labels and class weights in dtypes that it accepts.",
    affected={"torch": ">=2.0"},
    tested={"torch": "2.16.0"},
    targets=("torch",),
    fails_with="expected (scalar type|target dtype)",
    advice=Advice(
        __name__,
        errors=(
            r"expected target dtype to be Long",
            rf"expected scalar type Long but found (?: {wordings.INTEGER} | {wordings.FLOAT} )",
            r"Found dtype \w{1,60} but expected",
            r"Expected floating point type for target with class probabilities",
            r"nll_loss \w{0,60} . not implemented for .(?:Int|Float|Double|Short|Char|Bool)",
            r"result type \w{1,60} can.t be cast to the desired output type (?:Long|Int|Short|Char|Byte|Bool)",
        ),
        shared_errors=(wordings.FLOATS_DIFFER["any"], r"Subtraction, the .-. operator, with two bool"),
        raised_in=r"cross_entropy | _loss | kl_div | backward",
        meaning="a loss got labels or class weights of a dtype that it does not take.",
        by_hand=(
            "pass class ids as labels.long(), other targets as labels.float(), and take the loss on logits.float()."
        ),
        left_alone=("float class ids, and multi-label targets other than 0 and 1, have no single reading."),
        keywords="loss labels label crossentropyloss cross entropy bce mse target class weights",
        fixes={
            _CLASS_WEIGHTS: (
                "take the loss on logits.float(), and give it its class weights as weight=weight.float()."
            ),
            rf"Long \w{{0,12}}? ,? but (?: found | got ) {wordings.FLOAT}": (
                "keep class ids as int64 from the start. If the targets are quantities, use a loss for regression."
            ),
            r"Long \w{0,12}? ,? but (?: found | got ) | not implemented for": "pass the class ids as labels.long().",
            rf"Found dtype {wordings.FLOAT}": (
                "give both operands one dtype, as in loss(prediction.float(), target.float())."
            ),
        },
    ),
)
