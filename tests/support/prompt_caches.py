"""Writes OpenBMB's prompt cache, the file that holds a model's default voice."""

import gguf
import numpy as np

from omni_cpp._native import probe


def write_prompt_cache(path, model, voice, steps):
    """The voice's state, in the makers' layout."""
    state = probe.voice_state(model._native, voice._prompt(), steps)
    low, low_tail, high, high_tail, conditioned, plain, tails = state
    count = len(voice.tokens)

    def keys_then_values(cache, rows):  # [layers, heads, rows, 2 * size]
        return np.concatenate([cache[:, 0, :, :rows], cache[:, 1, :, :rows]], axis=-1)

    branches = np.stack([keys_then_values(each, 2 * count) for each in (conditioned, plain)])
    layers, width = len(conditioned), tails.shape[1]
    by_frame = tails.reshape(layers, 2, 2, 2, width)  # layer, convolution, frame, branch
    tensors = {
        "spk_cb": voice.embedding,
        "conformer_cnn_cache": np.vstack([low_tail, high_tail]),
        "conformer_att_cache": np.concatenate(
            [np.tile(keys_then_values(low, count), (1, 1, 2, 1)), keys_then_values(high, 2 * count)]
        ),
        "estimator_cnn_cache": by_frame.transpose(3, 0, 2, 1, 4).reshape(2, layers, 2, 2 * width),
        "estimator_att_cache": branches.reshape(2, -1, *branches.shape[3:]),
    }
    writer = gguf.GGUFWriter(path, "")
    writer.kv_data[0].clear()
    keys = {"version": 2, "n_timesteps": steps, "pre_lookahead": 3, "chunk_main": 25}
    for key, value in (keys | {"chunk_total": 28, "up_rate": 2}).items():
        writer.add_int32(f"mtmd.prompt_cache.{key}", value)
    for name, values in tensors.items():
        writer.add_tensor(f"prompt_cache.{name}", np.ascontiguousarray(values, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
