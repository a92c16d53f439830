"""Which of a script's modules and classes is its model."""

from __future__ import annotations

import ast
import inspect
from collections.abc import Iterable, Mapping, Sequence
from types import ModuleType
from typing import Any

from torch import nn

from convcalc.readers.torch import keras_models
from convcalc.readers.torch.scripts.source import Source


def unwrapped(thing: Any) -> Any:
    """The module inside DataParallel or torch.compile."""
    parallel = isinstance(thing, nn.DataParallel | nn.parallel.DistributedDataParallel)
    compiled = isinstance(thing, nn.Module) and "_orig_mod" in vars(thing).get("_modules", ())
    return unwrapped(next(thing.children())) if parallel or compiled else thing


def has_weights(module: nn.Module) -> bool:
    """Also for a module whose constructor is still running."""
    return "_modules" in vars(module) and any(part._parameters for part in module.modules())


def has_forward(module: nn.Module) -> bool:
    return getattr(module.forward, "__func__", None) is not nn.Module.forward


def own_methods(kind: type) -> set[str]:
    """The names of those that it adds to torch's and Keras's."""
    own = (one for one in kind.__mro__ if one.__module__.split(".")[0] not in ("torch", "keras"))
    methods = {name for one in own for name, x in vars(one).items() if inspect.isfunction(x)}
    return methods - {"__init__", "forward"}


def is_accessory(module: nn.Module) -> bool:
    """A loss, a metric or a transform of the data, or a Sequential of them."""
    if type(module) is nn.Sequential:
        return all(map(is_accessory, module))
    return _is_accessory_class(type(module))


def _is_accessory_class(kind: type) -> bool:
    packages = {"transforms", "augmentation", "preprocessing", "torchmetrics"}
    return any(
        one.__name__.endswith("Loss") or packages & {*one.__module__.split(".")}
        for one in kind.__mro__
    )


def is_model_class(thing: Any, script: ModuleType) -> bool:
    """One of the script's own. Its base may come from a package that is missing."""
    if not isinstance(thing, type) or thing.__module__ != script.__name__:
        return False
    runs = issubclass(thing, nn.Module) or (
        hasattr(thing, "forward") and not hasattr(thing, "backward")
    )
    return runs and not _is_accessory_class(thing)


def outermost(variables: Mapping[str, Any], built: Sequence[nn.Module]) -> dict[str, nn.Module]:
    """The modules that are part of no other, named by their variable or else by their type."""
    modules = ((name, unwrapped(one)) for name, one in variables.items())
    named = {id(one): (name, one) for name, one in modules if isinstance(one, nn.Module)}
    found = [(name, one) for name, one in named.values() if _may_be_model(one)]
    # A function that has returned leaves no variables.
    found = found or [(type(one).__name__, one) for one in built if _may_be_model(one)]
    inner = {id(part) for _, one in found for part in _parts(one) if part is not one}
    found = [(name, one) for name, one in found if id(one) not in inner]
    names = [name for name, _ in found]
    return {
        f"{name} #{names[:index].count(name) + 1}" if names.count(name) > 1 else name: one
        for index, (name, one) in enumerate(found)
    }


def _may_be_model(module: nn.Module) -> bool:
    kind = type(module)
    runs = "forward" in vars(module) or not kind.__module__.startswith("torch.nn.modules.container")
    return (runs or kind is nn.Sequential) and not is_accessory(module)


def _parts(module: nn.Module) -> Iterable[nn.Module]:
    return keras_models.layers_of(module) if keras_models.is_keras(module) else module.modules()


def candidates(
    source: Source, script: ModuleType, modules: Mapping[str, nn.Module]
) -> dict[str, Any]:
    """Those of `modules` and of the script's classes that nothing else uses."""
    classes = {name: one for name, one in vars(script).items() if is_model_class(one, script)}
    in_modules = {kind for one in modules.values() for p in _parts(one) for kind in type(p).__mro__}
    used = _used_names(source, classes)
    unused = {name: c for name, c in classes.items() if name not in used and c not in in_modules}
    found = {name: one for name, one in modules.items() if name not in used} | unused
    # A pool or an activation that lies beside a network is not the model.
    weighty = {n: one for n, one in found.items() if isinstance(one, type) or has_weights(one)}
    return weighty or found


def _used_names(source: Source, classes: Mapping[str, type]) -> set[str]:
    """What the classes mention, also through functions, and the classes that are passed to them."""
    mentions = {
        node.name: {name.id for name in ast.walk(node) if isinstance(name, ast.Name)} - {node.name}
        for cell in source.cells
        for node in cell.tree.body
        if isinstance(node, ast.ClassDef | ast.FunctionDef)
    }
    used = {
        argument.id
        for node in source.nodes()
        if isinstance(node, ast.Call) and getattr(node.func, "id", None) in classes
        for argument in (*node.args, *(keyword.value for keyword in node.keywords))
        if isinstance(argument, ast.Name)
    }
    waiting = list(classes)
    while waiting:
        new = mentions.get(waiting.pop(), set()) - used
        used |= new
        waiting += new
    return used
