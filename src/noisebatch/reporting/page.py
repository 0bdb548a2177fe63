"""The HTML page, with its figures inside it."""

from base64 import b64encode
from collections.abc import Sequence

import pandas as pd
from jinja2 import Environment, PackageLoader, StrictUndefined

from noisebatch.reporting import display
from noisebatch.reporting.configurations import Configuration
from noisebatch.reporting.critical import CriticalBatch
from noisebatch.reporting.panels import label_of
from noisebatch.reporting.styles import styles_for


def render_page(
    configurations: Sequence[Configuration],
    table: pd.DataFrame,
    images: dict[str, bytes],
    critical: CriticalBatch | None,
) -> str:
    """`images` holds a PNG for each column of metrics.csv that was drawn."""
    environment = Environment(
        loader=PackageLoader("noisebatch.reporting", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
    )
    styles = zip(configurations, styles_for(len(configurations)), strict=True)
    return environment.get_template("page.html").render(
        configurations=configurations,
        rows=table.to_dict("records"),
        colours={each.name: style.colour for each, style in styles},
        results=display.results(table),
        training=display.training(table),
        noise=display.noise(table),
        recommendations=display.recommendations(table),
        critical=critical,
        images={label_of(column): b64encode(png).decode() for column, png in images.items()},
        shared={
            key: value
            for key, value in configurations[0].settings.items()
            if not key.endswith("._target_")
            and all(each.settings.get(key) == value for each in configurations)
        },
    )
