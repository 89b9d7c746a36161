"""A kill or an edit at any step of `predict` loses no byte of a user's files."""

import os
import shutil
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from datasets import (
    read_array,
)
from nnunetv2_msr import UserError
from predictions import (
    VOXEL_ML,
    assert_volumes_match_masks,
    read_rows,
    write_mask,
    write_random_scan,
)


class Killed(BaseException):
    pass


@contextmanager
def intercept_renames(rename_count, action):
    """Call `action` after that many renames. If it raises Killed, no later rename or deletion takes effect."""
    state = {"remaining": rename_count, "is_killed": False}

    def wrap(function):
        def call(*arguments, **options):
            if state["is_killed"]:
                raise Killed
            function(*arguments, **options)
            state["remaining"] -= 1
            if state["remaining"] == 0:
                state["is_killed"] = action is None
                if action:
                    action()

        return call

    with pytest.MonkeyPatch.context() as patch, suppress(Killed):
        for name in ("replace", "rename", "unlink"):
            patch.setattr(Path, name, wrap(getattr(Path, name)))
        yield


class User:
    """Edits the output directory, and remembers the content of each file that it has written."""

    def __init__(self, directory):
        self.directory, self.contents, self.edit_count = directory, {}, 0

    def edit_file(self, name, kind):
        file = self.directory / name
        file.parent.mkdir(parents=True, exist_ok=True)
        self.edit_count += 1
        if kind == "delete":
            file.unlink(missing_ok=True)
            self.contents.pop(file, None)
            return
        if kind == "corrupt" and file.exists():  # one byte, with the same size and modification time
            status, content = file.stat(), bytearray(file.read_bytes())
            content[len(content) // 2] ^= 0x80 + self.edit_count
            file.write_bytes(content)
            os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
        elif name.endswith((".nii", ".mhd")):
            write_mask(file, self.edit_count)
        else:
            file.write_bytes((file.read_bytes() if file.exists() else b"{}") + b" " * self.edit_count)
        self.contents[file] = file.read_bytes()

    def assert_nothing_lost(self):
        assert {file: file.exists() and file.read_bytes() for file in self.contents} == self.contents


EDITS = st.tuples(
    st.sampled_from(
        [
            "a.nii",
            "a.npz",
            "a.pkl",
            "overlays/a.png",
            "b.zraw",
            "predictions.csv",
            "review.html",
            "plans.json",
            "dataset.json",
        ]
    ),
    st.sampled_from(["write", "corrupt", "delete"]),
)


CALLS = st.fixed_dictionaries(
    {
        "source": st.sampled_from(["first", "second", "damaged"]),
        "model": st.integers(0, 1),
        "resume": st.booleans(),
        "save_probabilities": st.booleans(),
        "overlays": st.booleans(),
        "parts": st.sampled_from([(1, 0), (2, 0), (2, 1)]),
        # After this many renames, the process is killed or the user edits a file.
        "event": st.none() | st.tuples(st.integers(1, 29), st.none() | EDITS),
    }
)


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    root = tmp_path_factory.mktemp("sources")
    for seed, name in enumerate(("first/a.nii", "first/b.mhd", "second/a.nii", "damaged/a.nii")):
        write_random_scan(root / name, seed)
    os.truncate(root / "damaged/a.nii", 400)
    return root


def call_predict(predictors, sources, user, call):
    """Return the results, or None if the call was rejected or killed."""
    options = {name: call[name] for name in ("resume", "save_probabilities", "overlays")}
    options |= {"parts": call["parts"][0], "part": call["parts"][1], "readers": 0, "writers": 0}
    rename_count, edit = call["event"] or (0, None)
    action = edit and (lambda: user.edit_file(*edit))
    with pytest.MonkeyPatch.context() as patch, intercept_renames(rename_count, action), suppress(UserError):
        # Drawing and flushing would take most of the time, and decide nothing here.
        patch.setattr(os, "fsync", lambda descriptor: None)
        patch.setattr("nnunetv2_msr.images.overlays.save_overlay", lambda _, mask, *rest: mask.tofile(rest[-1]))
        return predictors[call["model"]].predict_folder(sources / call["source"], user.directory, **options)


FULL_CALL = {"source": "first", "model": 0, "resume": False, "save_probabilities": True, "overlays": True}
FULL_CALL |= {"parts": (1, 0), "event": None}


@settings(max_examples=30)
@given(first_call=st.just(FULL_CALL) | CALLS, steps=st.lists(st.tuples(st.lists(EDITS, max_size=2), CALLS), max_size=5))
@example(first_call=FULL_CALL, steps=[([("b.zraw", "corrupt"), ("overlays/a.png", "write")], FULL_CALL)])
def test_no_sequence_of_calls_and_edits_loses_a_byte(predictors, sources, first_call, steps):
    with tempfile.TemporaryDirectory() as directory:
        user, scans_by_mask = User(Path(directory)), {}
        for edits, call in [([], first_call), *steps]:
            for edit in edits:
                user.edit_file(*edit)
            scans_by_mask = {name: scan for name, scan in scans_by_mask.items() if (user.directory / name).exists()}
            results = call_predict(predictors, sources, user, call) or []
            user.assert_nothing_lost()
            for result in () if call["event"] else results:
                if result.mask:
                    assert scans_by_mask.setdefault(result.mask, call["source"]) == call["source"]
                    mask = read_array(user.directory / result.mask)
                    expected = pytest.approx((mask == 1).sum() * VOXEL_ML) if mask.max() <= 3 else None  # corrupt byte
                    assert result.volumes_ml.get("liver") == expected


@pytest.mark.parametrize("edit", [None, ("a.nii", "write")], ids=["kill", "edit"])
def test_a_kill_or_an_edit_at_every_step_of_a_rerun(predictors, sources, tmp_path, edit):
    call = FULL_CALL | {"source": "second"}
    call_predict(predictors, sources, User(tmp_path / "start"), call)
    for rename_count in range(1, 23):
        user = User(shutil.copytree(tmp_path / "start", tmp_path / str(rename_count)))
        call_predict(predictors, sources, user, call | {"model": 1, "event": (rename_count, edit)})
        (result,) = call_predict(predictors, sources, user, call | {"resume": True})
        user.assert_nothing_lost()
        assert_volumes_match_masks(user.directory, read_rows(user.directory).values())
        if not user.contents:  # every file was still replaceable
            assert (result.mask, result.message) == ("a.nii", "")
            assert all(
                file.read_bytes() == (user.directory / file.name).read_bytes() for file in tmp_path.glob("start/a.nii")
            )
    assert edit is None or not user.contents, "the last steps must be covered"
