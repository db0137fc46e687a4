"""Whatever the input, the parsers answer with a result or with `Invalid`."""

import copy
import json
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from mesh.resources import Invalid, decode, documents, normalise, parse, parse_quantity, warnings

SAMPLE = Path(__file__).with_name("sample.yaml").read_bytes()
MANIFESTS = [document.value for document in documents.load(SAMPLE)]

scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8)
values = st.recursive(
    scalars | st.sampled_from(["\ud800", "port:1", "s3://", "1e99", 10**400]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner),
    max_leaves=4,
)


def slots(value):
    """Every (container, key) inside `value`."""
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], (dict, list)):
            yield from slots(value[key])


@settings(max_examples=600)
@given(st.sampled_from(range(len(MANIFESTS))), st.integers(0, 999), values)
def test_a_manifest_with_any_value_anywhere_is_refused_or_survives_the_store(which, where, value):
    manifest = copy.deepcopy(MANIFESTS[which])
    places = list(slots(manifest))
    container, key = places[where % len(places)]
    container[key] = value
    try:
        spec = parse(manifest)
    except Invalid as refusal:
        assert 0 < len(refusal.message.encode()) < 1000
        return
    stored = decode(json.dumps(normalise(manifest)))
    assert (parse(stored), normalise(stored)) == (spec, normalise(manifest))
    assert set(warnings(stored)) <= set(warnings(manifest))


@settings(max_examples=300)
@given(
    st.integers(0, len(SAMPLE)),
    st.integers(0, 20),
    st.binary(max_size=4) | st.text("{}[]&*!<:-?|>'\"#%\n\t ,", max_size=6).map(str.encode),
)
def test_a_damaged_file_is_refused_or_read_as_plain_values(start, length, junk):
    with suppress(Invalid):
        found = [
            each.value for each in documents.load(SAMPLE[:start] + junk + SAMPLE[start + length :])
        ]
        assert json.loads(json.dumps(found)) == found


@given(
    st.recursive(
        st.booleans() | st.integers(-(2**64), 2**64) | st.text(max_size=8),
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("xyz<: "), inner),
        max_leaves=8,
    ),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"]),
)
def test_what_the_libraries_write_is_read_back(value, encoding):
    for text in (yaml.safe_dump({"a": value}), json.dumps({"a": value})):
        assert [each.value for each in documents.load(text.encode(encoding))] == [{"a": value}]


@pytest.mark.parametrize(
    ("text", "size"),
    [("0", 0), ("1k", 1000), ("1.5Gi", 3 << 29), ("1e3", 1000), ("1E", 10**18), ("1500m", 2)],
)
def test_quantities(text, size):
    assert parse_quantity(text) == size


@pytest.mark.parametrize("text", ["", "-1", "1GB", "1K", "Mi", "1e99", "9" * 5000])
def test_bad_quantities(text):
    with pytest.raises(Invalid):
        parse_quantity(text)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[" * 100_000, "nested more than 32"),
        ('{"kind":"Predictor","spec":' + '{"a":' * 40 + "1" + "}" * 41, "nested more than 32"),
        ('{"kind":"Predictor","spec":{"a":"' + "x" * 300_000 + '"}}', "the limit is 262144"),
        (" " * 2_000_000, "the limit is 262144"),
        ('{"kind":"Predictor","kind":"Predictor"}', "duplicate key 'kind'"),
        ('{"kind":"Predictor","spec":{"a":NaN}}', "JSON cannot"),
        ('{"kind":"Pod"}', "cannot be applied"),
        ("[]", "must be a map"),
        ("{", "not JSON"),
    ],
    ids=range(9),
)
def test_limits_hold_for_json_from_the_network(text, cause):
    with pytest.raises(Invalid, match=cause):
        parse(decode(text))


def test_parsing_needs_no_yaml():
    program = "import sys, mesh.resources; sys.exit('yaml' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
