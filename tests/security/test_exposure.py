"""What a mesh with no set-up lets in: callers on its own machine, and no web page."""

import json
import shutil
import uuid
from pathlib import Path
from urllib.parse import quote

import pytest
from playwright.async_api import async_playwright

from mesh.errors import MeshError
from mesh.server.settings import RoleSettings
from tests.support.manifests import scripted_runtime, scripted_service
from tests.support.mesh import ISVC, Role, Up, http, stored
from tests.support.rollouts import BODY, by_rest
from tests.support.security import attempt

FILE = Path("any")
# Reserved for documentation, so no machine has it, and even a broken guard could not bind it.
ELSEWHERE = "192.0.2.1"


@pytest.fixture(scope="module")
def url(etcd):
    return etcd.url(uuid.uuid4().hex)


@pytest.fixture(scope="module")
def mesh(tmp_path_factory, url):
    with Up(tmp_path_factory.mktemp("exposure"), store=url, access_log=True) as mesh:
        mesh.client.apply(scripted_runtime(log=mesh.script.file), scripted_service("a"))
        yield mesh


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "10.0.0.1", "localhost.example", "0"])
def test_beyond_loopback_a_role_needs_credentials_or_to_be_told(host):
    def check(secret=None, **flags):
        RoleSettings(store="", host=host, **flags).require_credentials(secret, "--the-flag")

    check(FILE)
    check(tls_client_ca=FILE)
    check(insecure=True)
    encrypted = {"tls_cert": FILE, "tls_key": FILE}
    for flags in {}, encrypted, encrypted | {"tls_client_ca": FILE, "tls_client_auth": "optional"}:
        with pytest.raises(MeshError, match="--the-flag or --tls-client-ca, or say --insecure"):
            check(**flags)


@pytest.mark.parametrize(
    ("command", "needs"),
    [("up", "--tokens-file"), ("server", "--tokens-file"), ("agent", "--peer-token-file")],
)
def test_each_role_refuses_before_it_binds_or_opens_its_store(tmp_path, command, needs):
    own = {"up": {"data_dir": tmp_path / "data"}, "agent": {"runtime": "r"}}.get(command, {})
    with Role(tmp_path, command, host=ELSEWHERE, store=f"sqlite://{tmp_path}/db", **own) as role:
        assert role.wait() == 1
        assert f"could run code here: give {needs}" in role.log
    assert not (tmp_path / "db").exists()


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({}, 200),
        ({"Host": "localhost:1", "Origin": "http://localhost:1"}, 200),
        ({"Host": "[::1]:1"}, 200),
        ({"Sec-Fetch-Site": "same-origin", "Sec-Fetch-Dest": "script"}, 200),
        ({"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}, 200),
        ({"Origin": "https://site.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "localhost:1", "Origin": "http://localhost:2"}, 403),
        ({"Host": "rebound.example:1", "Origin": "http://rebound.example:1"}, 403),
        ({"Host": "127.0.0.1.example"}, 403),
        ({"Host": "0.0.0.0:1"}, 403),
        ({"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "image"}, 403),
        ({"Sec-Fetch-Site": "same-site", "Sec-Fetch-Dest": "iframe"}, 403),
    ],
)
def test_requests_that_another_site_makes_a_browser_send_are_refused(mesh, headers, status):
    for url, body in [
        (f"{mesh.url}/v2/models/a/infer", BODY.encode()),
        (f"{mesh.url}/console/overview", None),
        (f"http://{mesh.serving()['metrics']}/metrics", None),
    ]:
        got, answer_headers, _ = http(url, body, headers)
        assert got == status, url
        assert "Access-Control-Allow-Origin" not in answer_headers


REACH = """async ([url, body]) => {
    const image = new Image();
    image.src = url;
    await Promise.allSettled([
        fetch(`${url}/infer`, {method: "POST", mode: "no-cors", body}),
        fetch(url, {mode: "no-cors"}),
        image.decode(),
    ]);
}"""


@pytest.mark.slow
async def test_in_chromium_only_the_meshs_own_page_reaches_a_model(mesh):
    mesh.client.apply(scripted_service("bait"))
    other_site = f"http://localhost:{mesh.serving()['metrics'].rpartition(':')[2]}/live"
    async with async_playwright() as driver:
        browser = await driver.chromium.launch(executable_path=shutil.which("chromium"))
        page = await browser.new_page()
        for site, calls in (other_site, 0), (f"{mesh.url}/v2", 3):
            await page.goto(site)
            await page.evaluate(REACH, [f"{mesh.url}/v2/models/bait", BODY])
            assert mesh.metric("mesh_model_requests_total", model="bait") == calls
        await browser.close()
    mesh.client.delete(ISVC, "bait")


def test_a_web_page_cannot_manage_through_the_grpc_port(mesh):
    apply = "/mesh.v1.Registry/Apply"
    assert attempt(mesh.channel, apply, {})[0] == "OK"
    refusal = attempt(mesh.channel, apply, {"origin": "https://site.example"})
    assert refusal == ("PERMISSION_DENIED", "calls from web pages are refused")


HOSTILE = [
    "../../format/current",
    "a/",
    "%61",
    "a\r\nset-cookie: x=1",
    "\x00\x1b[2J\x7f",
    "<script>{name}</script>",
    " \u202e\u2028💥 ",
]


def test_hostile_ids_stay_text_in_keys_headers_and_logs(mesh, url):
    mesh.ready("a")
    mesh.client.apply(*map(scripted_service, HOSTILE))
    for name in HOSTILE:
        model_id = mesh.infer(name).model_name
        assert model_id.rpartition("__")[0] == name
        assert by_rest(mesh, name)[0] == model_id
        _, headers, body = http(f"{mesh.url}/v2/models/{quote(name, safe='')}/ready")
        assert json.loads(body)["name"] == name
        assert "set-cookie" not in headers

    assert {each["name"] for each in mesh.events("request")} >= set(HOSTILE)
    assert all(line.startswith("{") for line in mesh.log.split("\n")[:-1])
    assert not {"\x00", "\x1b", "\r"} & set(mesh.log)
    keys = stored(url)
    assert all(key.isascii() and key.isprintable() for key in keys)
    assert sum(key.startswith("services/") and key.count("/") == 1 for key in keys) == 8

    for name in HOSTILE:
        assert mesh.client.delete(ISVC, name)
    assert mesh.holders("a")
    assert sum(key.startswith(("services/", "vmodels/", "models/")) for key in stored(url)) == 3
