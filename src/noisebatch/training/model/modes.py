"""Which parts of a model train, and in which mode."""

from fnmatch import fnmatchcase

from torch import nn

from noisebatch.errors import InputError, some_of


def set_modes(model: nn.Module, freeze: list[str], keep_modes: bool) -> None:
    """Put the model in training mode, but for its frozen parts.

    Those are the modules that `freeze` names, and any that came in evaluation mode with no weight
    to train.
    """
    frozen = [module for module in model.modules() if not module.training and _is_fixed(module)]
    if not keep_modes:
        model.train()
    for pattern in freeze:
        named = [module for name, module in model.named_modules() if fnmatchcase(name, pattern)]
        if not named:
            parts = some_of([name for name, _ in model.named_children()], 20)
            raise InputError(f"freeze: the model has no part {pattern}; at its top are {parts}")
        frozen += [module.requires_grad_(False) for module in named]
    for module in frozen:
        module.eval()


def _is_fixed(module: nn.Module) -> bool:
    return {parameter.requires_grad for parameter in module.parameters()} == {False}
