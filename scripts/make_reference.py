"""Write docs/reference.md from the signatures and docstrings of the public names."""

import inspect
from pathlib import Path

import krr_dask
from krr_dask._estimators import docstrings

PAGE = Path(__file__).parents[1] / "docs/reference.md"
HEAD = """# Reference

Every public name, with the start of its docstring, and the estimators' parameters and attributes. `help()` has the
rest, with examples, and `krr-dask COMMAND --help` describes the commands.
"""


#: Where a parameter means something else, in the order in which these override each other.
VARIANTS = {
    "In the `CV` estimators": docstrings.FOR_TUNED,
    "In the classifiers": docstrings.FOR_CLASSIFIERS,
    "In the `Auto` estimators": docstrings.FOR_LEARNED,
}


def cell(text):
    """Return a docstring's text as a cell of a Markdown table."""
    line = " ".join(text.split())
    return line.replace("``", "`").replace(":class:", "").replace(":meth:", "").replace("|", "\\|")


def summary(thing):
    return cell(inspect.getdoc(thing).split("\n\n")[0])


def call(name, thing, most=8):
    parameters = inspect.signature(thing).parameters.values()
    words = [str(parameter.replace(annotation=parameter.empty)) for parameter in parameters if parameter.name != "self"]
    return f"`{name}({', '.join(words if len(words) <= most else [words[0], '...'])})`"


def table(title, head, rows):
    lines = [head, ["---"] * len(head), *rows]
    return f"\n## {title}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines)


def methods(estimators):
    """Yield a row for each method that this package defines, with the estimators that have it."""
    found = {}
    for estimator in estimators:
        for name, method in inspect.getmembers(estimator, inspect.isfunction):
            if name[0] != "_" and method.__module__.startswith("krr_dask"):
                found.setdefault((name, call(name, method), summary(method)), []).append(estimator.__name__)
    for (_, signature, text), owners in sorted(found.items()):
        yield signature, text, "all" if len(owners) == len(estimators) else ", ".join(owners)


def defaults(name, estimators):
    """Return a parameter's commonest default, followed by any other with the estimators that have it."""
    owners = {}
    for estimator in estimators:
        parameters = inspect.signature(estimator).parameters
        if name in parameters:
            owners.setdefault(f"`{parameters[name].default!r}`", []).append(estimator.__name__)
    commonest, *others = sorted(owners, key=lambda default: -len(owners[default]))
    return "; ".join([commonest, *(f"{default} in {', '.join(owners[default])}" for default in others)])


def parameters(estimators):
    """Yield a row for each parameter, and one more wherever it means something else."""
    for name, description in docstrings.PARAMETERS.items():
        yield f"`{name}`", cell(description.type), defaults(name, estimators), cell(description.text)
        for where, variant in VARIANTS.items():
            if name in variant:
                yield "", cell(variant[name].type), "", f"*{where}:* {cell(variant[name].text)}"


def page():
    public = {name: getattr(krr_dask, name) for name in krr_dask.__all__}
    estimators = list(filter(inspect.isclass, public.values()))
    callables = [(call(name, thing), summary(thing)) for name, thing in public.items() if callable(thing)]
    attributes = [(f"`{name}`", *map(cell, description)) for name, description in docstrings.ATTRIBUTES.items()]
    text = HEAD + table("krr_dask", ["Name", "Is"], [*callables, ("`__version__`", "The release.")])
    text += table("Methods", ["Method", "Does", "In"], methods(estimators))
    text += table("Parameters", ["Parameter", "Type", "Default", "Meaning"], parameters(estimators))
    text += table("Fitted attributes", ["Attribute", "Type", "Meaning"], attributes)
    for module in filter(inspect.ismodule, public.values()):
        classes = {name: getattr(module, name) for name in module.__all__}
        rows = [
            (f"`{name}`" if issubclass(kind, Exception) else call(name, kind), summary(kind))
            for name, kind in classes.items()
        ]
        text += table(module.__name__, ["Name", "Is"], rows)
    return text


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
