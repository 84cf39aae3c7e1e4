"""Why a solver cannot serve a request, and which change of settings would.

Both come from the routes' declarations. Advice is checked against the whole request before it is given, so that
following it does not lead to another refusal.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from krr_dask._plan.shape import Request
from krr_dask._settings import Settings
from krr_dask._solvers.method import Method
from krr_dask.errors import InputError


def _kernel_name(settings: Settings) -> str:
    if isinstance(settings.kernel, str):
        return settings.kernel
    return "composed" if isinstance(settings.kernel, dict) else type(settings.kernel).__name__


def _cause(method: Method, request: Request) -> str:
    """Return the sentence that says why none of the routes that were asked for serves the request."""
    settings = request.settings
    asked = method.routes_asked_for(settings)
    if not asked:
        return f"The {method.name} solver has no route={settings.route!r}."
    if any(not route.lacks(request) for route in method.routes):
        subject = f"route={settings.route!r}"
        lacking = asked[0].lacks(request)
    else:
        subject = f"the {method.name} solver"
        lacking = min((route.lacks(request) for route in method.routes), key=len)
    return lacking[0].refusal.format(subject=subject, kernel=_kernel_name(settings), loss=settings.loss)


def _remedies(method: Method, request: Request, methods: Mapping[str, Method]) -> Iterator[str]:
    """Yield changes of settings under which the request is served, those that keep more of it first."""
    any_route = replace(request, settings=request.settings.replace(route="auto"))
    if method.serving_routes(any_route):
        yield "route='auto'"
    if method.approximate:
        for other in methods.values():
            if other.approximate and other is not method:
                if other.serving_routes(request):
                    yield f"solver={other.name!r}"
                elif other.serving_routes(any_route):
                    yield f"solver={other.name!r} with route='auto'"
    if all(methods[name].serving_routes(request) for name in ("dense", "cg")):
        yield "solver='exact'"
    if not methods["dense"].serving_routes(request):
        yield "solver='local'" if methods["local"].serving_routes(request) else "fit with all the rows"
    yield "solver='dense'"


def require_served(method: Method, request: Request, methods: Mapping[str, Method]) -> None:
    """Raise an ``InputError`` unless a route of the method serves the request. Its advice may name ``methods``."""
    shape, settings = request.shape, request.settings
    kernel = _kernel_name(settings)
    if not shape.kernel.positive_definite and not settings.is_ridge:
        raise InputError(
            f"The kernel {kernel!r} is not positive definite, so only the squared loss has a solution with it."
        )
    if not method.serving_routes(request):
        raise InputError(f"{_cause(method, request)} Use {next(_remedies(method, request, methods))}.")
    for restriction in method.restrictions:
        if restriction.is_violated(request):
            raise InputError(
                f"{restriction.setting}={restriction.value!r} serves {restriction.scope}; not the kernel {kernel!r} "
                f"on these {shape.features} features. Leave it out."
            )
