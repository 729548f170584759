"""From the files that a run or a sweep saved to a page, a summary and a timeline."""

from headrace.report.markdown import summary
from headrace.report.page import write_report
from headrace.report.trace import write_trace

__all__ = ["summary", "write_report", "write_trace"]
