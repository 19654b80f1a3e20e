"""Gives each layer in the API reference the arguments, prose and example of its family.

The source documents a family once, on its base classes. This Griffe extension joins those parts.
"""

import inspect
import re
import textwrap

import griffe

SECTION = re.compile(r"^(Args|Example):\n((?:(?: .*)?(?:\n|$))*)", re.MULTILINE)
ARGUMENT = re.compile(r"^    (\w+): .*(?:\n     .*)*", re.MULTILINE)


def parts(cls):
    """The prose of a class's docstring, its `Args` entries by name, and its example."""
    text = inspect.cleandoc(cls.docstring.value) if cls.docstring else ""
    sections = dict(SECTION.findall(text))
    entries = {match[1]: match[0] for match in ARGUMENT.finditer(sections.get("Args", ""))}
    return SECTION.sub("", text).strip(), entries, sections.get("Example", "")


def parameters(lineage):
    """The nearest constructor's parameters, and the keywords that it passes on to the others."""
    own, *inherited = (cls["__init__"].parameters for cls in lineage if "__init__" in cls.members)
    found = {parameter.name: parameter for parameter in own}
    for parameter in (parameter for group in inherited for parameter in group):
        if parameter.kind is griffe.ParameterKind.keyword_only:
            found.setdefault(parameter.name, parameter)
    return sorted(found.values(), key=lambda parameter: parameter.name == "kwargs")


def complete(layer, described):
    lineage = [layer, *layer.mro()]
    family = [parts(cls) for cls in lineage if cls.module is layer.module]
    for _, entries, _ in reversed(family):
        described = described | entries
    taken = parameters(lineage)
    names = [parameter.name for parameter in taken if parameter.name not in ("self", "kwargs")]
    text = "\n\n".join(prose for prose, _, _ in family if prose)
    text += "\n\nArgs:\n" + "\n".join(described[name] for name in names)
    if example := next((example for _, _, example in family if example), None):
        text += f"\n\nExamples:\n{textwrap.indent(textwrap.dedent(example), '    ')}"
    return text, taken


class LayerReference(griffe.Extension):
    def on_package(self, *, pkg, **kwargs):
        module = pkg["layers"]
        layers = [member.final_target for member in module.classes.values()]
        # Average and Lp pooling leave the arguments of their windows to max pooling's docstring.
        _, windows, _ = parts(module["regular.MaxPooling"])
        for layer, (text, taken) in [(layer, complete(layer, windows)) for layer in layers]:
            layer.docstring = griffe.Docstring(text, parent=layer)
            init = griffe.Function("__init__", parameters=griffe.Parameters(*taken))
            layer.set_member("__init__", init)
