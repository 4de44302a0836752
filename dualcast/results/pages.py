"""HTML pages that need no script and no network, and in which a user's text stays text."""

import base64
import io
from typing import Any, cast

import jinja2
import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure


def filled(package: str, template: str, **values: Any) -> str:
    """A package's template, which may extend base.jinja."""
    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader([jinja2.PackageLoader(own, ".") for own in (package, "dualcast.results")]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template(template).render(**values)


def image_of(axes: Axes) -> str:
    """The figure that holds them, as an image's address."""
    svg = io.BytesIO()
    with mpl.rc_context({"svg.hashsalt": "dualcast"}):
        cast(Figure, axes.figure).savefig(svg, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()
