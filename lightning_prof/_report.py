"""The Report as users hold it. It stands apart from its fields, since loading and showing one build on those."""

import os

from lightning_prof.analysis.liveness import as_it_is_now
from lightning_prof.analysis.loading import find_report
from lightning_prof.report import schema


class Report(schema.Report):
    """What one run measured. Attributes mirror the keys of report.json.

    Example::

        report = Report.load("lightning_logs/version_0/profile")
        print(report.steps.p50_s, report.phases["gradient/forward"].total_s)
    """

    @classmethod
    def load(cls, path: "str | os.PathLike[str]") -> "Report":
        """Read a report file, or the report in a folder. A folder of unmerged rank reports is merged.

        Raises:
            ValueError: If there is no readable report at `path`. The message says why.
        """
        return cls(**vars(find_report(path).report))

    def _repr_html_(self) -> str:
        from lightning_prof.render.html.page import html_fragment  # matplotlib and Jinja2 load only now

        return html_fragment(as_it_is_now(self))
