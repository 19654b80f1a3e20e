"""Writes the API reference from the docstrings. Run it after changing one: `make reference`."""

import functools
import inspect
import re
import textwrap
from pathlib import Path

import keras_pooling
from keras_pooling import layers, ops, plotting
from keras_pooling.compat import tf_nn, torch_nn

PAGES = {
    "layers.md": ("Layers", [layers]),
    "ops.md": ("Ops", [ops]),
    "compat.md": ("tf.nn and torch functions", [tf_nn, torch_nn]),
    "functions.md": ("Other functions", [keras_pooling, plotting]),
}
NOTICE = "<!-- Written by docs/reference.py from the docstrings. Edit those instead. -->"


def signature(name, function):
    parameters = inspect.signature(function).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    text = f"{name}{inspect.Signature(bare)}".replace("'", '"')
    return f"```py\n{textwrap.fill(text, 96, subsequent_indent='    ')}\n```"


def markdown(docstring):
    """Turns the sections of a docstring in Keras's style into paragraphs, lists and code."""
    text, *sections = re.split(r"^(\w+):\n", inspect.cleandoc(docstring), flags=re.MULTILINE)
    parts = [text.strip()]
    for title, body in zip(sections[::2], sections[1::2]):
        body = textwrap.dedent(body).strip()
        if title == "Example":
            parts.append(f"```pycon\n{body}\n```")
        elif title in ("Args", "Raises"):
            parts.append(re.sub(r"^([\w*]+):", r"- `\1`:", body, flags=re.MULTILINE))
        else:
            parts.append(f"**{title}:** {body}")
    return "\n\n".join(parts)


def entries(module):
    """Each public name's section. The ranks of a layer share one, and short names join theirs."""
    groups = {}
    for name in module.__all__:
        value = getattr(module, name)
        if inspect.isclass(value):
            family = re.sub(r"\dD$", "", value.__name__)
            groups.setdefault(family, (value.__init__, []))[1].append(name)
        elif callable(value):
            groups[name] = value, [name]
    for title, (function, names) in groups.items():
        listed = [] if names == [title] else [", ".join(f"`{name}`" for name in names)]
        longest = max(names, key=len)
        yield title, [*listed, signature(longest, function), markdown(function.__doc__)]


@functools.cache
def page(name):
    title, modules = PAGES[name]
    parts = [NOTICE, f"# {title}"]
    for module in modules:
        sections = dict(entries(module))
        parts += [f"## {module.__name__}", markdown(module.__doc__)]
        for heading, body in sections.items():
            parts += [f"### {heading}", *body]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    for name in PAGES:
        (Path(__file__).parent / name).write_text(page(name), "utf-8")
