"""The package's modules import each other without a circle."""

from graphlib import CycleError, TopologicalSorter

import grimp
import pytest


def test_there_is_no_import_circle():
    """Imports inside functions and under TYPE_CHECKING count too."""
    graph = grimp.build_graph("esmm", exclude_type_checking_imports=False, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert "esmm.estimator" in imports["esmm"]  # so the graph is not empty
    try:
        TopologicalSorter(imports).prepare()
    except CycleError as error:
        pytest.fail("These modules import each other: " + " -> ".join(reversed(error.args[1])))
