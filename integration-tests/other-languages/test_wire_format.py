"""Our .proto for Apache's protocol, against the descriptors inside their Python package."""

from pathlib import Path

import grpc_tools
import pytest
from google.protobuf import descriptor_pb2, descriptor_pool
from grpc_tools import protoc
from rocketmq.grpc_protocol import service_pb2

THEIRS = service_pb2.DESCRIPTOR.pool
FILE = "apache/rocketmq/v2/messaging.proto"


@pytest.fixture(scope="module")
def ours(tmp_path_factory):
    out, pool = tmp_path_factory.mktemp("proto") / "set", descriptor_pool.DescriptorPool()
    folders = [Path(__file__).parents[2] / "proto", Path(grpc_tools.__file__).parent / "_proto"]
    arguments = [f"-I{folder}" for folder in folders] + ["--include_imports", f"-o{out}", FILE]
    assert protoc.main(["protoc", *arguments]) == 0
    for file in descriptor_pb2.FileDescriptorSet.FromString(out.read_bytes()).file:
        pool.Add(file)
    return pool.FindFileByName(FILE)


def shape(field):
    named = field.message_type or field.enum_type
    oneof = field.containing_oneof
    return field.number, field.type, named and named.full_name, field.is_repeated, oneof and oneof.name


def test_every_field_has_their_number_and_type(ours):
    messages = list(ours.message_types_by_name.values())
    messages += [nested for message in messages for nested in message.nested_types]
    assert len(messages) > 40
    for message in messages:
        theirs = THEIRS.FindMessageTypeByName(message.full_name).fields_by_name
        for field in message.fields:
            assert shape(field) == shape(theirs[field.name]), field.full_name


def test_every_enum_value_has_their_number(ours):
    assert "Code" in ours.enum_types_by_name
    for enum in ours.enum_types_by_name.values():
        theirs = THEIRS.FindEnumTypeByName(enum.full_name).values_by_name
        for value in enum.values:
            assert value.number == theirs[value.name].number, value.name


def test_the_twelve_calls_have_their_signatures(ours):
    def signature(call):
        return (
            call.input_type.full_name,
            call.output_type.full_name,
            call.client_streaming,
            call.server_streaming,
        )

    service = ours.services_by_name["MessagingService"]
    theirs = THEIRS.FindServiceByName(service.full_name).methods_by_name
    assert len(service.methods) == 12
    for call in service.methods:
        assert signature(call) == signature(theirs[call.name])
