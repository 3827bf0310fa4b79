"""Every mask and score function of the package attn-gym, forward and backward, in each place.

    pip install attn-gym==0.0.17
    pytest tests/gym_functions.py -k gpu

The suite does not collect this file: it has its own functions of the same kinds.
"""

import pytest
import torch
from attn_gym import masks, mods

from support.flex import block_mask, check_flex
from support.helpers import each

HEADS, LENGTH, SIZE = 2, 256, 32


def offsets(device):
    return torch.tensor([0, 70, 71, 200, LENGTH], device=device)


def tree(device):
    parents = [-1, *((node - 1) // 3 for node in range(1, LENGTH - 100))]
    return masks.generate_jetspec_tree_causal_mask_mod(
        100, masks.build_tree_ancestor_matrix(parents, device)
    )


def tile_sizes(device):
    return torch.randint(1, 33, (LENGTH // 32,)).to(device)


def chosen_tiles(device):
    return torch.rand(1, HEADS, LENGTH // 32, LENGTH // 32).argsort()[..., :3].to(device)


MASKS = {
    "batchify": lambda _: masks.batchify_mask_mod(masks.causal_mask, 100),
    "block diffusion": lambda _: masks.generate_block_diffusion_mask(LENGTH // 2, 16),
    "causal": lambda _: masks.causal_mask,
    "dilated": lambda _: masks.generate_dilated_sliding_window(40, 3),
    "documents": lambda device: masks.generate_doc_mask_mod(masks.causal_mask, offsets(device)),
    "packed": lambda device: masks.generate_packed_causal_doc_mask_mod(offsets(device)),
    "flamingo": lambda device: masks.generate_vision_cross_attention_mask_mod(
        torch.tensor([[0, 150], [90, LENGTH]], device=device), LENGTH // 2
    ),
    "global": lambda device: masks.generate_global_sliding_window(
        20, (torch.rand(LENGTH) < 0.05).to(device)
    ),
    "jetspec training": lambda _: masks.generate_jetspec_training_mask_mod(64, 16),
    "jetspec tree": tree,
    "natten": lambda _: masks.generate_natten(16, 16, 5, 5),
    "tiled natten": lambda _: masks.generate_tiled_natten(16, 16, 5, 5, 4, 4),
    "morton natten": lambda _: masks.generate_morton_natten(16, 16, 5, 5),
    "prefix": lambda _: masks.generate_prefix_lm_mask(90),
    "shared prefix": lambda device: masks.generate_shared_prefix_mask_mod(
        offsets(device), torch.tensor([0, 0, 2, 2], device=device)
    ),
    "window": lambda _: masks.generate_sliding_window(50),
    "sta 2d": lambda _: masks.generate_sta_mask_mod_2d((12, 20), (12, 12), (4, 4), 16),
    "sta 3d": lambda _: masks.generate_sta_mask_mod_3d((4, 8, 8), (2, 6, 6), (2, 2, 2)),
    "spatial": lambda _: masks.generate_spatial_head_mask_mod(16, 6, 40, 2, True, 16),
    "temporal": lambda _: masks.generate_temporal_head_mask_mod(16, 6, 40, 2),
    "vsa": lambda device: masks.generate_vsa_mask_mod(chosen_tiles(device), 32, tile_sizes(device)),
    "vsa padding": lambda device: masks.vsa.generate_vsa_padding_mask_mod(tile_sizes(device), 32),
}


def spatial_bias(device):
    distances = torch.randint(6, (1, LENGTH, LENGTH), dtype=torch.int32).to(device)
    return lambda table: mods.generate_graphormer_spatial_bias(table, distances)


def edge_bias(device):
    types = torch.randint(4, (1, LENGTH, LENGTH, 3), dtype=torch.int32).to(device)
    lengths = torch.randint(4, (1, LENGTH, LENGTH), dtype=torch.int32).to(device)
    return lambda table: mods.generate_graphormer_edge_bias(table, types, lengths)


def rope(device):
    queries, keys = (torch.randn(1, heads, LENGTH, 16).to(device) for heads in (HEADS, 1))
    return lambda: mods.generate_mla_rope_score_mod(queries, keys, HEADS, 0.25)


# For each, what makes it from the tensors that it learns, and their shapes.
SCORES = {
    "activation": (lambda _: mods.generate_activation_score_mod, []),
    "alibi": (lambda _: lambda: mods.generate_alibi_bias(HEADS), []),
    "spatial bias": (spatial_bias, [(HEADS, 6)]),
    "edge bias": (edge_bias, [(HEADS, 3, 4)]),
    "rope": (rope, []),
    "sandwich": (lambda device: lambda: mods.generate_sandwich_bias(HEADS, LENGTH, 16, device), []),
    "cap": (lambda _: lambda: mods.generate_tanh_softcap(3), []),
}


@each("name", MASKS)
def test_masks(place, name):
    q, k, v = place.randn(3, 1, HEADS, LENGTH, SIZE)
    if name == "jetspec tree":
        q = q[:, :, 100:]
    check_flex(q, k, v, None, block_mask(MASKS[name](place.device), q, k, by_head=True))


@each("name", SCORES)
def test_scores(place, name):
    maker, shapes = SCORES[name]
    learned = [torch.randn(shape).to(place.device) for shape in shapes]
    check_flex(*place.randn(3, 1, HEADS, LENGTH, SIZE), maker(place.device), None, learned)


def test_the_cap_that_is_a_custom_operator_is_refused(place):
    score_mod = mods.generate_tanh_softcap(3, approx=True)
    with pytest.raises(NotImplementedError, match=r"autograd\.Function"):
        check_flex(*place.randn(3, 1, HEADS, LENGTH, SIZE), lambda: score_mod)
