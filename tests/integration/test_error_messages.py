"""A misspelt class name or a broken download ends with its cause, not with a traceback."""

import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from huggingface_hub import constants

from datasets import run
from nnunetv2_msr import UserError
from nnunetv2_msr.model.class_lookup import describe_unknown_class
from nnunetv2_msr.weights.hub import download_file


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("1 2d 0 -tr nnUNetTrainerMSRUnet", "no trainer nnUNetTrainerMSRUnet. Did you mean nnUNetTrainerMSRUNet?"),
        ("-tr UNesT -c 2d", "no trainer UNesT. Did you mean nnUNetTrainerUNesT?"),
        ("-tr nnUNetTrainer_7epochs", "no trainer nnUNetTrainer_7epochs. `nnUNetv2_msr doctor` lists the plugin's."),
        ("-d 1 -pl nnUnetPlannerUNest", "no planner nnUnetPlannerUNest. Did you mean nnUNetPlannerUNesT?"),
        ("-tr nnUNetTrainer_5epochs -pl nnUNetPlannerResEncM -p Other", None),
    ],
)
def test_unknown_class_gets_a_suggestion(arguments, expected):
    assert describe_unknown_class(arguments.split()) == (expected and f"nnU-Net finds {expected}")


def test_misspelt_trainer_shows_no_traceback():
    output = run("nnUNetv2_train", 1, "2d", 0, "-tr", "nnUNetTrainerUnest", "-device", "cpu", succeeds=False)
    assert output.endswith("finds no trainer nnUNetTrainerUnest. Did you mean nnUNetTrainerUNesT?\n")
    assert "Traceback" not in output


class TruncatingHandler(BaseHTTPRequestHandler):
    """Announces 1000 bytes, and closes the connection before the first."""

    def do_HEAD(self):
        self.send_response(200)
        for name, value in {"X-Repo-Commit": "0" * 40, "ETag": "abc", "Content-Length": "1000"}.items():
            self.send_header(name, value)
        self.end_headers()

    do_GET = do_HEAD


def test_interrupted_download_is_a_user_error(tmp_path, monkeypatch):
    with HTTPServer(("127.0.0.1", 0), TruncatingHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/{{repo_id}}/resolve/{{revision}}/{{filename}}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", constants.DEFAULT_ETAG_TIMEOUT)  # not the environment's
        monkeypatch.setattr("time.sleep", lambda seconds: None)  # the client waits between its retries
        with pytest.raises(UserError, match=r"RemoteProtocolError.*try again"):
            download_file("owner/model", "model.pt")
        server.shutdown()
    assert not list(tmp_path.rglob("model.pt"))
