import socket
from types import SimpleNamespace

import pytest
from huggingface_hub import HfApi, constants, hf_hub_download

from cramming_sas.errors import OfflineError, UserError
from cramming_sas.storage.hub import describe_hub_error, raise_if_permanent, translate_hub_errors
from tests.mock_hub import ERROR_MESSAGES


@pytest.fixture
def repository(hub, tmp_path):
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "other.json").write_text("{}")
    name = f"generated/{tmp_path.name}"
    hub.repositories[name] = tmp_path
    return name


def capture_error(hub, monkeypatch, repository, status):
    monkeypatch.setattr(hub, "get_error_status", lambda method, url: status)
    with pytest.raises(OSError) as info:
        HfApi().model_info(repository)
    return info.value


@pytest.mark.parametrize("status", ERROR_MESSAGES)
def test_message_has_the_status_and_the_servers_message(hub, monkeypatch, repository, status):
    description = describe_hub_error(capture_error(hub, monkeypatch, repository, status))
    assert description.startswith(f"HTTP {status} ") and ERROR_MESSAGES[status].rstrip(".") in description
    assert "(request Root=" in description and ("HF_TOKEN" in description) == (status < 500)


@pytest.mark.parametrize("status", [401, 403, 404])
def test_denied_or_missing_file_is_permanent(hub, monkeypatch, repository, status):
    with pytest.raises(UserError, match=f"^Cannot read a file: HTTP {status} "):
        raise_if_permanent(capture_error(hub, monkeypatch, repository, status), "Cannot read a file")


@pytest.mark.parametrize("status", [429, 503])
def test_overload_is_retried(hub, monkeypatch, repository, status):
    assert raise_if_permanent(capture_error(hub, monkeypatch, repository, status), "Cannot read a file") is None


def test_status_is_found_in_a_wrapped_error(hub, monkeypatch, repository):
    import datasets

    monkeypatch.setattr(hub, "get_error_status", lambda method, url: 403)
    with pytest.raises(UserError, match=r"HTTP 403 Forbidden.*HF_TOKEN"), translate_hub_errors("key", repository, ""):
        datasets.load_dataset(repository)


def test_missing_dataset_names_the_token(hub):
    import datasets

    with pytest.raises(UserError, match="HF_TOKEN"), translate_hub_errors("key", "nobody/nothing", ""):
        datasets.load_dataset("nobody/nothing")


def test_unreachable_hub_falls_back_to_the_cache_without_retries(repository, monkeypatch):
    path = hf_hub_download(repository, "config.json")
    with socket.socket() as closed_port:
        closed_port.bind(("127.0.0.1", 0))  # without listening, so it refuses connections
        endpoint = f"http://127.0.0.1:{closed_port.getsockname()[1]}"
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr("huggingface_hub.utils._http.time", SimpleNamespace(sleep=lambda _: pytest.fail("retried")))
        with translate_hub_errors("key", repository, ""):
            assert hf_hub_download(repository, "config.json", endpoint=endpoint) == path
        with pytest.raises(OfflineError, match="is unreachable"), translate_hub_errors("key", repository, ""):
            hf_hub_download(repository, "other.json", endpoint=endpoint)
    assert not constants.HF_HUB_OFFLINE
