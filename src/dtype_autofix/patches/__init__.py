"""One folder is one patch. In a checkout the folders lie at the top level; the wheel ships them here."""

from dtype_autofix import _patches_folder

__path__ = [_patches_folder()]
