"""Write docs/reference.md from the signatures and docstrings of the public names."""

import inspect
from pathlib import Path

import krr_dask

PAGE = Path(__file__).parents[1] / "docs/reference.md"
HEAD = """# Reference

Every public name, with the start of its docstring; `help()` has the rest. [Python](python.md#parameters) describes the
estimators' parameters, and `krr-dask COMMAND --help` the commands.
"""


def summary(thing):
    return (
        " ".join(inspect.getdoc(thing).split("\n\n")[0].split())
        .replace("``", "`")
        .replace(":class:", "")
        .replace(":meth:", "")
        .replace("|", "\\|")
    )


def call(name, thing, most=8):
    parameters = [own.replace(annotation=own.empty) for own in inspect.signature(thing).parameters.values()]
    words = [str(own) for own in parameters if own.name != "self"]
    return f"`{name}({', '.join(words if len(words) <= most else [words[0], '...'])})`"


def table(title, head, rows):
    lines = [head, ["---"] * len(head), *rows]
    return f"\n## {title}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines)


def methods(kinds):
    """Those of this package, and the classes that have each."""
    found = {}
    for kind in kinds:
        for name in dir(kind):
            own = getattr(kind, name)
            if name[0] != "_" and inspect.isfunction(own) and own.__module__.startswith("krr_dask"):
                found.setdefault((name, call(name, own), summary(own)), []).append(kind.__name__)
    for (_, signature, text), owners in sorted(found.items()):
        yield signature, text, "all" if len(owners) == len(kinds) else ", ".join(owners)


def page():
    public = {name: getattr(krr_dask, name) for name in krr_dask.__all__}
    callables = [(call(name, own), summary(own)) for name, own in public.items() if callable(own)]
    text = HEAD + table("krr_dask", ["Name", "Is"], [*callables, ("`__version__`", "The release.")])
    text += table("Methods", ["Method", "Does", "In"], methods(list(filter(inspect.isclass, public.values()))))
    for module in filter(inspect.ismodule, public.values()):
        own = {name: getattr(module, name) for name in module.__all__}
        rows = [
            (f"`{name}`" if issubclass(kind, Exception) else call(name, kind), summary(kind))
            for name, kind in own.items()
        ]
        text += table(module.__name__, ["Name", "Is"], rows)
    return text


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
