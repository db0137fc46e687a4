"""The pure parts: names, forbidden addresses, and what parameters may change."""

import re
from ipaddress import IPv6Address

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mesh.errors import Code, MeshError
from mesh.storage.addresses import is_forbidden, may_see_credentials
from mesh.storage.clouds import store_config
from mesh.storage.names import folder_name, inner_path
from mesh.storage.request import Location, merge


@given(st.text(max_size=512) | st.text("a._-/", max_size=300))
def test_folder_names_are_safe_and_cannot_be_taken_by_another_id(model_id):
    name = folder_name(model_id)
    assert re.fullmatch(r"[A-Za-z0-9-][A-Za-z0-9._-]{0,199}", name)
    assert name == model_id or folder_name(name) != name
    assert folder_name(model_id + "\n") != name


def test_ordinary_ids_are_their_own_folder_names():
    assert folder_name("iris.v2__isvc-6b2eb0b8bf") == "iris.v2__isvc-6b2eb0b8bf"


@given(st.lists(st.sampled_from(["", ".", "..", "a", "..."]), max_size=6))
def test_inner_paths_never_climb(parts):
    if ".." in parts:
        with pytest.raises(MeshError, match="leaves its folder"):
            inner_path("/".join(parts))
    else:
        assert inner_path("/".join(parts)) == "/".join(p for p in parts if p in ("a", "..."))


@given(st.ip_addresses(network="169.254.0.0/16"))
def test_link_local_addresses_are_forbidden_in_every_form(ip):
    six_to_four = IPv6Address(b"\x20\x02" + ip.packed + bytes(10))
    forms = [ip, f"::ffff:{ip}", IPv6Address(f"::{ip}"), f"64:ff9b::{ip}", six_to_four]
    assert all(is_forbidden(str(form)) for form in [*forms, int(ip), hex(int(ip))])


def test_only_link_local_and_metadata_addresses_are_forbidden():
    assert all(map(is_forbidden, ["fe80::1", "fe80::1%eth0", "fd00:ec2::254", "100.100.100.200"]))
    allowed = ["127.0.0.1", "::1", "10.0.0.7", "169.255.0.1", "::ffff:10.0.0.7", "2001:db8::1"]
    assert not any(map(is_forbidden, allowed))


def test_credentials_stay_with_their_scheme_host_and_port():
    assert may_see_credentials("https://a.test/x", "https://A.test:443/y?z")
    for other in ("http://a.test", "https://a.test:8443", "https://b.a.test", "ftp://a.test"):
        assert not may_see_credentials("https://a.test", other)
    for trick in ("https://a.test@b.test", "https://b.test\\@a.test", "https://a.test.b.test"):
        assert not may_see_credentials("https://a.test", trick)


S3 = {"type": "s3", "access_key_id": "id", "secret_access_key": "hush", "bucket": "b"}
HTTP = {"type": "http", "url": "https://a.test/base", "headers": {"X-Key": "hush"}}
AZURE = {"type": "azure", "account_name": "ours", "client_secret": "hush"}


@pytest.mark.parametrize(
    ("entry", "parameter", "value"),
    [
        (S3, "endpoint_url", "https://b.test"),
        (S3, "type", "http"),
        (S3, "certificate", "PEM"),
        (HTTP, "url", "https://b.test"),
        (HTTP, "url", "http://a.test"),
        (HTTP, "headers.Host", "b.test"),
        ({"type": "http", "headers": {"X-Key": "hush"}}, "url", "https://b.test"),
        (AZURE, "account_name", "theirs"),
        (AZURE, "authority_host", "https://b.test"),
        (AZURE, "connection_string", "BlobEndpoint=https://b.test"),
        ({"type": "hf", "token": "hush"}, "endpoint", "https://b.test"),
    ],
)
def test_parameters_cannot_redirect_stored_credentials(entry, parameter, value):
    with pytest.raises(MeshError, match="would redirect the credentials") as caught:
        merge("k", entry, {parameter: value})
    assert caught.value.code is Code.PERMISSION_DENIED
    assert "hush" not in caught.value.message


def test_parameters_choose_what_to_fetch():
    assert merge("k", S3, {"type": "s3", "bucket": "c"}).values == S3 | {"bucket": "c"}
    merged = merge("k", HTTP, {"url": "https://a.test?v=2", "headers.X-More": "1"})
    assert merged.values["headers"] == {"X-Key": "hush", "X-More": "1"}
    assert "hush" not in repr(merged)
    public = merge("k", {"type": "http", "url": "https://a.test"}, {"url": "https://b.test"})
    assert public.get("url") == "https://b.test"


def test_a_region_cannot_change_the_host():
    with pytest.raises(MeshError, match="not a valid region"):
        store_config(Location(S3 | {"region": "b.test/"}), ambient=False)


@pytest.mark.parametrize("kind", ["s3", "gcs", "azure"])
def test_ambient_credentials_need_the_operators_consent_and_endpoint(kind):
    parameters = {"type": kind, "bucket": "b", "container": "b", "account_name": "a"}

    def is_anonymous(ambient, **more):
        config, relies_on_ambient = store_config(merge("k", {}, parameters | more), ambient)
        assert relies_on_ambient == ("skip_signature" not in config)
        return not relies_on_ambient

    assert is_anonymous(ambient=False)
    assert not is_anonymous(ambient=True)
    assert is_anonymous(ambient=True, endpoint_url="https://b.test")
