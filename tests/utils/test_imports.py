import sys

import pytest

from elmtorch.utils.errors import MissingDependencyError
from elmtorch.utils.imports import import_optional_dependency


@pytest.fixture(autouse=True)
def patch_requirements(monkeypatch):
    requirements = [
        "numpy>=2",
        'absent_reader>=1.2; extra == "scans"',
        'python-absent_codec>=3; python_version < "3" and extra == "scans"',
        'absent_runtime>=4; extra == "export"',
    ]
    monkeypatch.setattr("importlib.metadata.requires", lambda _: requirements)


def test_missing_dependency_error_lists_the_installable_requirements_of_the_extra():
    with pytest.raises(MissingDependencyError, match=r'pip install "absent_reader>=1.2"$'):
        import_optional_dependency("absent_reader", "scans")


def test_dependency_excluded_by_its_marker_names_the_python_version():
    expected = rf"python-absent_codec .* no build for Python 3\.{sys.version_info.minor}"
    with pytest.raises(MissingDependencyError, match=expected):
        import_optional_dependency("absent_codec", "scans")
