"""Translates `storage-config` entries for S3, GCS and Azure into obstore's settings.

With no credentials obstore asks the cloud's metadata service, so every result either carries
credentials or turns signing off, unless `ambient` allows that search.
"""

import json
import re
from typing import Any

from mesh.errors import Code, MeshError
from mesh.storage.request import Location

# These names become part of a URL, where other characters could change its host.
_NAME = re.compile(r"[\w$][\w.-]*", re.ASCII)
_LABEL = re.compile(r"[\w-]+", re.ASCII)


def store_config(location: Location, ambient: bool) -> tuple[dict[str, Any], bool]:
    """Returns the settings, and whether they rely on ambient credentials."""
    translate = {"s3": _s3, "gcs": _gcs, "azure": _azure}[location.type]
    place, credentials = translate(location)
    # The pod's own identity is a stored credential too: a model may not say where it goes.
    ambient = ambient and not credentials and not location.endpoint_from_model
    if not credentials and not ambient:
        credentials = {"skip_signature": True}
    return {name: value for name, value in (place | credentials).items() if value}, ambient


def _s3(location: Location) -> tuple[dict[str, Any], dict[str, Any]]:
    bucket = location.get("bucket") or location.get("default_bucket") or location.require("bucket")
    region = location.get("region")
    place = {
        "bucket": _checked(bucket, "bucket", _NAME),
        "region": region and _checked(region, "region", _LABEL),
        "endpoint": _endpoint(location),
    }
    if credentials := _all_or_none(location, "access_key_id", "secret_access_key"):
        credentials["session_token"] = location.get("session_token")
    return place, credentials


def _gcs(location: Location) -> tuple[dict[str, Any], dict[str, Any]]:
    place = {
        "bucket": _checked(location.require("bucket"), "bucket", _NAME),
        "base_url": _endpoint(location),
    }
    if account := _all_or_none(location, "private_key", "client_email"):
        account["private_key_id"] = location.get("private_key_id")
        return place, {"service_account_key": json.dumps(account)}
    return place, {}


def _azure(location: Location) -> tuple[dict[str, Any], dict[str, Any]]:
    pairs = (part.partition("=") for part in location.get("connection_string").split(";"))
    given = {name.strip().lower(): value.strip() for name, _, value in pairs if value}
    account = given.get("accountname") or location.require("account_name")
    endpoint = given.get("blobendpoint", "").rstrip("/") or _endpoint(location)
    if not endpoint and (suffix := given.get("endpointsuffix")):
        endpoint = f"{given.get('defaultendpointsprotocol', 'https')}://{account}.blob.{suffix}"
    place = {
        "account_name": _checked(account, "account_name", _LABEL),
        "container_name": _checked(location.require("container"), "container", _NAME),
        "endpoint": endpoint,
    }
    if key := given.get("accountkey"):
        return place, {"account_key": key}
    if signature := given.get("sharedaccesssignature"):
        return place, {"sas_key": signature}
    if location.get("connection_string"):
        raise MeshError(
            Code.INVALID_ARGUMENT,
            "the connection string has neither an AccountKey nor a SharedAccessSignature",
        )
    if credentials := _all_or_none(location, "client_id", "client_secret", "tenant_id"):
        credentials["authority_host"] = location.get("authority_host")
    return place, credentials


def _endpoint(location: Location) -> str:
    endpoint = location.get("endpoint_url").strip().rstrip("/")
    return f"https://{endpoint}" if endpoint and "://" not in endpoint else endpoint


def _all_or_none(location: Location, *names: str) -> dict[str, str]:
    if not any(location.get(name) for name in names):
        return {}
    return {name: location.require(name) for name in names}


def _checked(value: str, name: str, pattern: re.Pattern[str]) -> str:
    if not pattern.fullmatch(value):
        raise MeshError(Code.INVALID_ARGUMENT, f"{value!r} is not a valid {name}")
    return value
