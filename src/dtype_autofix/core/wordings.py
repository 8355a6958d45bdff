"""Regular expressions for the ways in which torch 2.0 and later words a mismatch, for the advice to share."""

FLOAT = (
    r"(?: c10:: | at:: | CPU | torch\.(?:cuda\.)? )? (?: Half | BFloat16 | Float(?!8) | Double ) (?: Type | Tensor )?"
)
BYTE = r"(?: Byte | unsigned char | torch\.(?:cuda\.)?ByteTensor )"
INTEGER = rf"(?: Long | Int | Short | Char | Bool | signed char | {BYTE} )"
NARROW_IDS = r": Long, Int; but got (?: torch\. | CPU | CUDA | cuda\. ){1,2} (?: Byte | Char | Short | UInt )"
NOT_FLOAT = rf"(?: {INTEGER} | (?:c10::)? Float8 )"


def mismatches(first: str, second: str) -> dict[str, str]:
    """The messages that name two dtypes, by the operator that they are typical of."""
    return {
        "addmm": rf"(?: mat1 | self ) and mat2 must have the same dtype, but got {first} \w{{0,60}}? and {second}",
        "mm": rf"expected m(?:at)?1 and m(?:at)?2 to have the same dtype, but got: {first} \w{{0,60}}? != {second}",
        "any": rf"expected scalar type {first} \w{{0,60}}? but found {second}",
        "conv": (
            # The same dtype twice is a mismatch of devices.
            rf"Input type \( (?! torch\.(?:cuda\.)? (\w{{1,60}}) \) and \w{{1,60}}? type \( torch\.(?:cuda\.)? \1 \) )"
            rf"{first} \) and (?: bias | weight ) type \( {second} \) should be the same"
        ),
    }


FLOATS_DIFFER = {
    **mismatches(FLOAT, FLOAT),
    "old addmm": r"(?: mat1 | self ) and mat2 must have the same dtype (?! , but got )",
    "norm": r"mixed dtype \(CPU\):",
}
