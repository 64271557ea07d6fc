"""The order of the GPU tests among several workers. From a cold cache, compiles are most of a run.

xdist gives each worker an equal run of the list, and an idle one steals from the end of another's.
"""

from itertools import chain, islice


def spread(items, workers):
    """Each worker's run starts with slow tests. Those that need the same kernels stay together."""
    groups = {}
    for item in items:
        groups.setdefault(_group(item), []).append(item)
    quick, slow, ordered = iter(groups.pop(None, [])), list(groups.values()), []
    for worker in range(workers):
        ordered += chain(*slow[worker::workers])
        end = len(items) * (worker + 1) // workers
        ordered += islice(quick, max(end - len(ordered), 0))
    return [*ordered, *quick]


def _group(item):
    """None for a quick test."""
    if not item.get_closest_marker("gpu"):
        return None
    parameters = getattr(getattr(item, "callspec", None), "params", {})
    if "kit" not in parameters and not item.get_closest_marker("slow"):
        return None
    kernels = parameters.get("kit") or parameters.get("case")
    return (kernels, parameters["device"] == "native") if kernels else item.originalname
