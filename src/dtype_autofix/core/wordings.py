"""Regular expressions for the ways in which torch 2.0 and later words a mismatch, for the advice to share."""

_PREFIX = r"(?: c10:: | at:: | CPU | CUDA | MPS | torch\.(?:cuda\.)? )?"
FLOAT = rf"{_PREFIX} (?: Half | BFloat16 | Float(?!8) | Double ) (?: Type | Tensor )?"
BYTE = r"(?: Byte | unsigned char | torch\.(?:cuda\.)?ByteTensor )"
WHOLE = r"(?: (?: torch\.(?:cuda\.)? )? (?: Long | Int(?!8) | Short | Bool | UInt(?:16|32|64) ) )"
"""The dtypes of counts, ids and flags, as against those in which weights are quantized."""
QUANTIZED = r"(?: Char | signed char | (?:c10::)? Float8 )"
INTEGER = rf"(?: {WHOLE} | Char | signed char | {BYTE} )"
NARROW_IDS = r": Long, Int; but got (?: torch\. | CPU | CUDA | cuda\. ){1,2} (?: Byte | Char | Short | UInt )"
NOT_AN_INDEX = (
    r"tensors used as indices must be long",
    r"Expected dtype int\d{1,3} [\w/]{0,60} for index",
    r"one_hot is only applicable to index tensor",
)
"""These do not say which dtype was given."""
TENSOR_LISTS_DIFFER = r"Tensors of the same index must be on the same device and the same dtype"
NOT_FLOAT = rf"(?: {INTEGER} | (?:c10::)? Float8 )"


def mismatches(first: str, second: str) -> dict[str, str]:
    """The messages that name two dtypes, by the operator that they are typical of."""
    return {
        "addmm": rf"(?: mat1 | self ) and mat2 must have the same dtype, but got {first} \w{{0,60}}? and {second}",
        "mm": rf"expected m(?:at)?1 and m(?:at)?2 to have the same dtype, but got: {first} \w{{0,60}}? != {second}",
        "any": rf"expected scalar type {first} \w{{0,60}}? but found {second}",
        "conv": (
            # The same dtype twice is a mismatch of devices.
            rf"Input type \( (?! {_PREFIX} (\w{{1,9}}?) (?: Type | Tensor ) \) "
            rf"and \w{{1,6}}? type \( {_PREFIX} \1 (?: Type | Tensor ) )"
            rf"{first} \w{{0,12}}? \) and (?: bias | weight ) type \( {second} \w{{0,12}}? \) should be the same"
        ),
    }


def writes(destination: str, source: str) -> tuple[str, ...]:
    """The messages of the indexed writes that name their two dtypes."""
    return (
        rf"Index put requires the source and destination dtypes match, got {destination} for the destination and "
        + source,
        rf"expected self and source to have same dtypes but got {destination} and {source}",
        rf"self \( {destination} \) and source \( {source} \w{{0,60}} \) must have the same scalar type",
        rf"expected to have the same dtype, but got \(self\) {destination} and \(source\) {source}",
        rf"expected to have the same dtype, but got self.dtype = {destination} and source.dtype = {source}",
    )


FLOATS_DIFFER = {
    **mismatches(FLOAT, FLOAT),
    "old addmm": r"(?: mat1 | self ) and mat2 must have the same dtype (?! , but got )",
    "norm": r"mixed dtype \(CPU\):",
}
