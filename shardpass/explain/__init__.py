"""Why each collective is there. `Partitioned.explain()` gives an `Explanation`."""

from shardpass.explain.explanation import Explanation
from shardpass.explain.findings import Alternative, Cause, Collective, Profile, Source, Spent

__all__ = ["Alternative", "Cause", "Collective", "Explanation", "Profile", "Source", "Spent"]
