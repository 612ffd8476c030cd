"""What a checkpoint's own code calls when this package is installed.

That code is frozen into other people's folders, so what `modeling/generation.py` and
`modeling/modeling_atom.py` use of these two names must go on working.
"""

from typing import Any

from atom_hf.inference.completer import Completer

__all__ = ["Completer", "generate"]


def generate(*arguments: Any, **options: Any) -> Any:
    from atom_hf.inference.transformers_generate import generate  # which imports torch

    return generate(*arguments, **options)
