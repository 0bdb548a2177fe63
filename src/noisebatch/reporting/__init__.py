"""Run folders in; a table, figures and a page out. Never imports torch."""

from noisebatch.reporting.build import Report as Report
from noisebatch.reporting.build import write_report as write_report
from noisebatch.reporting.configurations import Configuration as Configuration
from noisebatch.reporting.configurations import load_configurations as load_configurations
from noisebatch.reporting.display import compact_table as compact_table
from noisebatch.reporting.figures import draw_figure as draw_figure
from noisebatch.reporting.table import summary_table as summary_table
