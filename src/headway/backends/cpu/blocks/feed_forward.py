"""Packs feed-forward networks, and mixtures of them."""

from functools import partial
from typing import assert_never

import numpy as np

from headway.backends.cpu._kernels import STRIP
from headway.backends.cpu.blocks.basic import BlockPacker, Packed
from headway.backends.cpu.packing import round_up
from headway.checkpoints.quantised import floats, type_name
from headway.models.blocks.feed_forward import ClampedSwiGLU, Dense, DenseAndExperts, Experts
from headway.models.spec import FeedForward


def pack_feed_forward(ffn: FeedForward, packer: BlockPacker) -> Packed:
    match ffn:
        case Dense():
            return _pack_dense(ffn, packer)
        case Experts():
            return _pack_experts(ffn, packer)
        case DenseAndExperts():
            return _pack_dense_and_experts(ffn, packer)
        case _:
            assert_never(ffn)


def _pack_dense(dense: Dense, packer: BlockPacker) -> Packed:
    fields: Packed = {
        "kind": "dense",
        "intermediate_size": dense.intermediate_size,
        "activation": dense.activation,
        "gated": dense.gated,
    }
    if isinstance(clamp := dense.activation, ClampedSwiGLU):
        fields |= {"activation": "clamped_swiglu", "alpha": clamp.alpha, "limit": clamp.limit}
    if not dense.gated:
        gate, up = None, packer.linear(packer.width, "up")
    elif type_name(packer.get("gate.weight")) == type_name(packer.get("up.weight")):
        gate, up = None, packer.linear(packer.width, "gate", "up")
    else:  # matrices of two types cannot be interleaved
        gate, up = packer.projection("gate", "up")
    down = packer.linear(round_up(dense.intermediate_size, STRIP), "down")
    return fields | {"gate": gate, "up": up, "down": down}


def _pack_experts(experts: Experts, packer: BlockPacker) -> Packed:
    stacks = {name: packer.get(f"experts.{name}") for name in experts.expert.tensors(packer.width)}
    tensors = ({name: stack[i] for name, stack in stacks.items()} for i in range(experts.count))
    pack_expert = partial(_pack_dense, experts.expert)
    return {
        "kind": "experts",
        "top_k": experts.top_k,
        "scoring": experts.scoring,
        "normalise": experts.normalise,
        "sum_eps": experts.sum_eps,
        "scale": experts.scale,
        "router": _pack_routing(packer, "router"),
        "selection_bias": packer.get("selection_bias"),
        "expert_scales": packer.get("expert_scales"),
        "experts": packer.pack_alike(pack_expert, tensors, "gate", "up", "down"),
        "shared": experts.shared and _pack_dense(experts.shared, packer.part("shared")),
        "shared_gate": _pack_routing(packer, "shared_gate") if experts.shared_gate else None,
    }


def _pack_routing(packer: BlockPacker, name: str) -> Packed:
    """In float32 or float16, with which all builds of the kernels leave the input unrounded.

    Weights that were trained in bfloat16 fit float16, but for the last bits of the very smallest.
    """
    weight = floats(packer.get(f"{name}.weight"))
    with np.errstate(all="ignore"):
        narrow = weight.astype(np.float16)
        fits = np.abs(narrow - weight).max() <= 1e-6 * np.abs(weight).max()
    tensors = {
        f"{name}.weight": narrow if fits else weight,
        f"{name}.bias": packer.get(f"{name}.bias"),
    }
    return packer.with_tensors(tensors, convert=False).linear(packer.width, name)


def _pack_dense_and_experts(block: DenseAndExperts, packer: BlockPacker) -> Packed:
    gains = {name: packer.get(f"{name}.weight") for name in block.NORMS}
    gains["router_before"] = gains["router_before"] * len(gains["router_before"]) ** -0.5
    norms = packer.with_tensors({f"{name}.weight": gain for name, gain in gains.items()})
    return {
        "kind": "dense_and_experts",
        "dense": _pack_dense(block.dense, packer),
        "experts": _pack_experts(block.experts, packer),
        **{name: norms.norm(block.norm, name) for name in block.NORMS},
    }
