"""`splice` against protobuf's own parser."""

import pytest
from google.protobuf import descriptor_pb2
from google.protobuf.message import DecodeError
from hypothesis import given
from hypothesis import strategies as st

from mesh.core.splice import MAX_FIELDS, read_string, write_string
from mesh.errors import Code, MeshError
from mesh.proto import inference_pb2 as pb

names = st.text() | st.text(min_size=130, max_size=140)
requests = st.builds(
    pb.ModelInferRequest,
    model_name=names,
    id=st.text(),
    raw_input_contents=st.lists(st.binary(max_size=300), max_size=3),
)
# Unknown fields of each wire type, the last with a tag of two bytes.
unknown = st.sampled_from(
    [b"\x78\xff\x01", b"\x79" + bytes(8), b"\x7d" + bytes(4), b"\xa2\x06\x01x"]
)
# Encoded messages merge when they are joined, which is how a field comes to occur twice.
encoded = st.lists(requests.map(lambda each: each.SerializeToString()) | unknown, max_size=4)

File = descriptor_pb2.FileDescriptorProto
OPTIONS_GO_PACKAGE = (8, 11)
options = st.fixed_dictionaries({}, optional={"go_package": names, "java_package": names})
files = st.builds(File, name=st.text(), options=st.none() | options)


@given(encoded.map(b"".join), names)
def test_a_field_is_read_and_replaced_as_protobuf_would(message, name):
    expected = pb.ModelInferRequest.FromString(message)
    assert read_string(message, (1,)) == expected.model_name
    expected.model_name = name
    assert pb.ModelInferRequest.FromString(write_string(message, (1,), name.encode())) == expected


@given(st.lists(files, max_size=3), names)
def test_a_nested_field_is_read_and_replaced_as_protobuf_would(parts, name):
    message = b"".join(part.SerializeToString() for part in parts)
    expected = File.FromString(message)
    assert read_string(message, OPTIONS_GO_PACKAGE) == expected.options.go_package
    expected.options.go_package = name
    assert File.FromString(write_string(message, OPTIONS_GO_PACKAGE, name.encode())) == expected


@given(encoded.map(b"".join), st.integers(0, 400), st.binary(max_size=3))
def test_a_damaged_message_is_refused_or_read_as_protobuf_reads_it(message, at, noise):
    message = message[:at] + noise + message[at + 1 :]
    try:
        name = read_string(message, (1,))
        assert name == pb.ModelInferRequest.FromString(message).model_name
    except MeshError as error:
        assert error.code is Code.INVALID_ARGUMENT
    except DecodeError:
        pass  # the damage is inside a field that only the model server looks into


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (b"\x0a\x05ab", "cut short"),
        (b"\x0a", "cut short"),
        (b"\x0a\x01\xff", "not UTF-8"),
        (b"\x00", "out of range"),
        (b"\x0f", "wire type 7"),
        (b"\x10" + b"\xff" * 11, "too long"),
        pytest.param(b"\x10\x00" * (MAX_FIELDS + 1), "fields", id="too many fields"),
    ],
)
def test_a_malformed_message_is_refused_with_the_cause(message, cause):
    with pytest.raises(MeshError, match=cause):
        read_string(message, (1,))
