from support.map_fixtures import write  # noqa: F401
from support.quick_runs import quick_runs  # noqa: F401
