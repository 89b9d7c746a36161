"""Deferred imports, the exit without teardown, and how far threads work ahead."""

import subprocess
import sys
import threading

import pytest

from nnunetv2_msr.runtime.imports import defer_imports, hide_optional_modules
from nnunetv2_msr.runtime.threads import MAX_PENDING_VOXELS, map_in_threads


def test_a_deferred_module_is_imported_on_first_use(tmp_path, monkeypatch):
    (tmp_path / "heavy_example.py").write_text("VALUE = []")
    monkeypatch.syspath_prepend(tmp_path)
    with hide_optional_modules("heavy_example"), pytest.raises(ImportError):
        import heavy_example
    with defer_imports("heavy_example", "sys"):
        import heavy_example

        assert sys.modules["sys"] is sys
    assert "heavy_example" not in sys.modules
    assert heavy_example.VALUE is sys.modules.pop("heavy_example").VALUE


def test_an_exit_without_teardown_keeps_the_status_the_output_and_exit_handlers():
    code = (
        "import atexit, sys; from nnunetv2_msr.runtime.imports import run_without_teardown; "
        "sys.exit(run_without_teardown(lambda: atexit.register(print, 'handler') and print('command') or 3))"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (result.returncode, result.stdout.split()) == (3, ["command", "handler"])


@pytest.mark.parametrize(("voxel_count", "expected"), [(0, 4), (MAX_PENDING_VOXELS // 2, 2), (MAX_PENDING_VOXELS, 1)])
def test_threads_keep_a_bounded_lead_over_the_consumer(voxel_count, expected):
    submitted, may_finish = [], threading.Event()

    def iterate_items():
        for index in range(20):
            submitted.append(index)
            if index == expected:
                may_finish.set()
            yield index

    results = map_in_threads(lambda index: may_finish.wait() and index, iterate_items(), 2, lambda _: voxel_count)
    assert {submitted[-1] - index for index in results if index < 20 - expected} == {expected}
