"""Text-only checkpoints, and the merges of a vocabulary."""

import json
import shutil

from omni_cpp.convert import recipe

CHATML = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
HEADS, HEAD_SIZE, ROWS = 4, 24, 512


def make_checkpoint(folder, model_type, width=96, hidden=256, tied=True):
    """Three layers with the tiny tokenizer, which has four tokens fewer than there are rows."""
    shutil.copytree(recipe.TINY_PROFILE.parent / "tokenizer-tiny", folder)
    (folder / "chat_template.jinja").write_text(CHATML)
    config = {
        "model_type": model_type,
        "num_attention_heads": HEADS,
        "num_key_value_heads": 2,
        "head_dim": HEAD_SIZE,
        "rope_theta": 5000,
        "tie_word_embeddings": tied,
    }
    (folder / "config.json").write_text(json.dumps(config))
    layer = {
        "input_layernorm": [width],
        "post_attention_layernorm": [width],
        "self_attn.q_proj": [HEADS * HEAD_SIZE, width],
        "self_attn.k_proj": [2 * HEAD_SIZE, width],
        "self_attn.v_proj": [2 * HEAD_SIZE, width],
        "self_attn.o_proj": [width, HEADS * HEAD_SIZE],
        "mlp.gate_proj": [hidden, width],
        "mlp.up_proj": [hidden, width],
        "mlp.down_proj": [width, hidden],
    }
    if model_type == "qwen3":
        layer |= {"self_attn.q_norm": [HEAD_SIZE], "self_attn.k_norm": [HEAD_SIZE]}
    shapes = {f"model.layers.{i}.{name}": layer[name] for i in range(3) for name in layer}
    shapes |= {"model.embed_tokens": [ROWS, width], "model.norm": [width], "lm_head": [ROWS, width]}
    specs = {f"{name}.weight": {"shape": shapes[name], "mean": 0, "std": 1} for name in shapes}
    recipe.write_safetensors(folder, specs, seed=0)
    return {name: recipe.widen(recipe.bfloat16_bits(name, spec)) for name, spec in specs.items()}


def all_merges(ids):
    """The published merge list, which follows from the order of the vocabulary."""
    merges = []
    for token in sorted(ids, key=ids.get):
        parts = list(token)
        while len(parts) > 2:
            ranks = [ids.get(parts[i] + parts[i + 1], len(ids)) for i in range(len(parts) - 1)]
            best = ranks.index(min(ranks))
            parts[best : best + 2] = [parts[best] + parts[best + 1]]
        if len(parts) == 2:
            merges.append(" ".join(parts))
    return merges
