import subprocess
import sys
from pathlib import Path

from google.protobuf.descriptor_pb2 import FileDescriptorProto, FileDescriptorSet

from stoker.csi.proto import csi_pb2, registration_pb2


def test_the_generated_modules_are_current(tmp_path):
    for module in (csi_pb2, registration_pb2):
        command = ["-m", "grpc_tools.protoc", "-I.", f"-o{tmp_path / 'set'}", module.DESCRIPTOR.name]
        subprocess.run([sys.executable, *command], cwd=Path(__file__).parents[2], check=True)
        (compiled,) = FileDescriptorSet.FromString((tmp_path / "set").read_bytes()).file
        for message in compiled.message_type:
            for each in (message, *message.nested_type):
                for field in each.field:
                    field.ClearField("json_name")  # generated modules leave it out
        assert compiled == FileDescriptorProto.FromString(module.DESCRIPTOR.serialized_pb)
