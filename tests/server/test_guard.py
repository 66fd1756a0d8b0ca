import sys
from pathlib import Path

import openai
import pytest

from mlxcel.server.openai.routes import ROUTES
from tests.support.servers import server_process

ALLOWED = "https://app.example"
KEY = {"Authorization": "Bearer one"}


@pytest.fixture(scope="module")
def guarded(tiny_folder, tmp_path_factory):
    keys = tmp_path_factory.mktemp("keys") / "keys.txt"
    keys.write_text("three\n\n# a comment\n four \n", encoding="utf-8-sig", newline="\r\n")
    command = [Path(sys.executable).with_name("mlxcel-server"), "-m", tiny_folder, "--port", "0"]
    command += ["--api-key", "one,two", "--api-key-file", keys]
    command += ["--allowed-origins", ALLOWED + "/", "--allowed-hosts", "LLM.example"]
    with server_process(*command, LLAMA_API_KEY="five") as served:
        yield served


@pytest.mark.parametrize("route", ROUTES, ids=lambda route: route.path)
def test_pitfall_55_every_route_and_alias_demands_the_key(guarded, route):
    method = "POST" if "POST" in route.methods else "GET"
    path = route.path.replace("{name:path}", "tiny")
    body = {"prompt": "a", "messages": [{"role": "user", "content": "a"}], "max_tokens": 1}
    wrong = [{"Authorization": value} for value in ("Bearer on", "Bearer", b"Bearer \xe9", "one")]
    for headers in ({}, {"X-Api-Key": "# a comment"}, *wrong):
        response = guarded.request(method, path, json=body, headers=headers)
        error = response.json()["error"]
        assert (response.status_code, error["type"], error["code"]) == (
            401,
            "authentication_error",
            401,
        )
    assert guarded.request(method, path, json=body, headers=KEY).status_code == 200


def test_keys_add_up_and_only_health_is_open(guarded):
    for key in ("one", "two", "three", "four", "five"):
        assert guarded.sdk(key).models.list().data
        assert guarded.request("GET", "/v1/models", headers={"X-Api-Key": key}).status_code == 200
    with pytest.raises(openai.AuthenticationError):
        guarded.sdk("six").models.list()
    for path, status in {"/": 200, "/health": 200, "/v1/health": 200, "/health/x": 401}.items():
        assert guarded.request("GET", path).status_code == status


def test_pitfall_56_a_preflight_passes_with_any_headers(guarded):
    wanted = "authorization, x-stainless-lang, openai-beta, x-invented-tomorrow"
    headers = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": wanted}
    response = guarded.request("OPTIONS", "/v1/completions", headers=headers | {"Origin": ALLOWED})
    assert response.status_code == 200
    assert response.headers["access-control-allow-origin"] == ALLOWED
    assert response.headers["access-control-allow-headers"] == wanted

    for key in (KEY, {}):  # the page can read errors too
        response = guarded.request("GET", "/v1/models", headers=key | {"Origin": ALLOWED})
        assert response.headers["access-control-allow-origin"] == ALLOWED


@pytest.mark.parametrize("method", ["GET", "POST", "OPTIONS"])
@pytest.mark.parametrize(
    "origin", ["https://other.example", ALLOWED + ".example", "null", "http://127.0.0.1:1"]
)
def test_a_foreign_origin_is_refused(guarded, method, origin):
    response = guarded.request(method, "/v1/completions", headers=KEY | {"Origin": origin})
    assert (response.status_code, "--allowed-origins" in response.text) == (403, True)
    assert "access-control-allow-origin" not in response.headers


def test_the_servers_own_origin_passes(guarded):
    assert guarded.request("GET", "/health", headers={"Origin": guarded.url}).status_code == 200


@pytest.mark.parametrize(
    ("host", "status"),
    [
        ("localhost:8080", 200),
        ("[::1]:8080", 200),
        ("llm.example:8080", 200),
        ("other.example", 403),
        ("localhost.other.example", 403),
        ("127.0.0.1.other.example", 403),
        ("[broken", 403),
    ],
)
def test_the_host_header(guarded, host, status):
    headers = {"Host": host, "Origin": f"http://{host}"}
    assert guarded.request("GET", "/health", headers=headers).status_code == status
