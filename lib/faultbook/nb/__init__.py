"""What notebook cells call. Each class is one kind of notebook, and each of its methods one cell.

A parameter left as None comes from its FAULTBOOK_* variable, then from the case, then from a default.
"""

from faultbook.nb.class_page import Investigation
from faultbook.nb.cluster_page import Preflight
from faultbook.nb.jobs_page import ManyJobs
from faultbook.nb.report_page import Postmortem
from faultbook.nb.running_page import RunningJob
from faultbook.nb.triage_page import Triage

__all__ = ["Investigation", "ManyJobs", "Postmortem", "Preflight", "RunningJob", "Triage"]
