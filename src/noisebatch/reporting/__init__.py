"""Run folders in; a table, figures and a page out. Never imports torch."""

from noisebatch.reporting.build import Report, write_report
from noisebatch.reporting.configurations import Configuration, load_configurations
from noisebatch.reporting.display import compact_table
from noisebatch.reporting.figures import draw_figure
from noisebatch.reporting.table import summary_table

__all__ = [
    "Configuration",
    "Report",
    "compact_table",
    "draw_figure",
    "load_configurations",
    "summary_table",
    "write_report",
]
