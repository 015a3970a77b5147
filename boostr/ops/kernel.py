"""A kernel as the registry holds it: a function, and the calls that it can take."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from boostr.ops.arguments import Args, Kwargs, tensors_in


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    try:
        return inspect.signature(function)
    except ValueError:  # a builtin, such as torch.relu
        return inspect.signature(lambda *args: None)


class Callee:
    """A kernel or predicate, called with only the keyword arguments that it declares."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        parameters = signature_of(function).parameters
        takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        self.keywords = None if takes_any else frozenset(parameters)

    def __call__(self, args: Args, kwargs: Kwargs) -> Any:
        if kwargs and self.keywords is not None:
            kwargs = {name: value for name, value in kwargs.items() if name in self.keywords}
        return self.function(*args, **kwargs)


@dataclass(frozen=True)
class Kernel:
    backend: str
    run: Callee
    when: Callee | None
    differentiable: bool
    defaults: Kwargs  # of the op's keyword-only arguments

    def applies(self, args: Args, kwargs: Kwargs) -> bool:
        """Not if the call sets a keyword that the kernel does not declare, or `when` refuses it."""
        if kwargs and self.run.keywords is not None:
            for name in kwargs.keys() - self.run.keywords:
                value = kwargs[name]
                if (
                    name not in self.defaults
                    or tensors_in((value,))
                    or value != self.defaults[name]
                ):
                    return False
        return self.when is None or bool(self.when(args, kwargs))
