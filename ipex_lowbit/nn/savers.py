"""Tells whether a state dict is being taken for code that knows nothing of packed bytes."""

import inspect
import traceback
from typing import Any

from torch import nn

from .bound import Bound

# An adapter is loaded onto models of any format. Loaders and offloading match a state dict's entries to the parameters.
_NEED_VALUES = (
    "peft.",
    "transformers.integrations.peft",
    "transformers.modeling_utils",
    "transformers.core_model_loading",
    "accelerate.big_modeling",
)


def saver_needs_values() -> bool:
    """Returns whether the caller of the running `state_dict()` needs float values in place of packed bytes.

    It walks the stack, because `state_dict()` tells a module neither its enclosing model nor its caller.
    """
    outermost: Any = None
    caller = ""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code.co_name == "state_dict" and isinstance(module := frame.f_locals.get("self"), nn.Module):
            outermost = module
        elif outermost is not None:
            caller = frame.f_globals.get("__name__", "")
            break
    # Another library's `save_pretrained` goes with a `from_pretrained` that builds float modules.
    is_foreign = hasattr(type(outermost), "save_pretrained") and not hasattr(outermost, "peft_config")
    return caller.startswith(_NEED_VALUES) or (is_foreign and not isinstance(outermost.save_pretrained, Bound))
