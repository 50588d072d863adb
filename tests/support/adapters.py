"""Writes safetensors files and PEFT adapters without PyTorch, and splits GGUF files."""

import json

import gguf
import numpy as np
from probing import noise

from omni_cpp.convert.safetensors_file import read_shards


def save_tensors(path, arrays):
    kinds = {"float32": "F32", "int32": "I32", "bool": "BOOL", "uint8": "U8"}
    header, offset = {}, 0
    for name, array in arrays.items():
        span = [offset, offset := offset + array.nbytes]
        header[name] = {
            "dtype": kinds[array.dtype.name],
            "shape": array.shape,
            "data_offsets": span,
        }
    text = json.dumps(header).encode()
    data = b"".join(array.tobytes() for array in arrays.values())
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def weights_of(checkpoint):
    return {name: tensor.whole() for name, tensor in read_shards(checkpoint).tensors.items()}


def replace_weights(checkpoint, arrays):
    for path in list(checkpoint.glob("model*.safetensors*")):
        path.unlink()
    save_tensors(checkpoint / "model.safetensors", arrays)


def factors(module, shape, rank=4, size=0.05):
    """The two matrices of one layer's update."""
    return {
        f"{module}.lora_A.weight": size * noise(f"{module}.A", rank, *shape[1:]),
        f"{module}.lora_B.weight": size * noise(f"{module}.B", shape[0], rank),
    }


def save_adapter(folder, tensors, **config):
    folder.mkdir(exist_ok=True)
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 8} | config
    (folder / "adapter_config.json").write_text(json.dumps(config))
    named = {f"base_model.model.{name}": np.float32(array) for name, array in tensors.items()}
    save_tensors(folder / "adapter_model.safetensors", named)
    return folder


def split_decoder(source, folder, tensors_each=16):
    """As llama.cpp's gguf-split does. Returns the splits in order."""
    folder.mkdir(exist_ok=True)
    reader = gguf.GGUFReader(source)
    writer = gguf.GGUFWriter(folder / source.name, "", split_max_tensors=tensors_each)
    writer.kv_data[0].clear()
    for name, field in reader.fields.items():
        if not name.startswith("GGUF."):
            writer.add_key_value(name, field.contents(), *field.types)
    for each in reader.tensors:
        writer.add_tensor(each.name, each.data, raw_dtype=each.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return sorted(folder.glob(f"{source.stem}-*-of-*.gguf"))
