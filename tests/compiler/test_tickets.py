"""Atomic adds that blocks make in the order of their tickets."""

import pytest
import torch

import tilelang_torch as tlt
import tilelang_torch.language as T
from support.helpers import on
from tilelang_torch.language.tickets import add_in_turn


def summing(blocks, ticket_of):
    @T.prim_func
    def add_up(
        terms: T.Tensor((blocks, 32, 64)), total: T.Tensor((32, 64)), count: T.Tensor((1,), T.int32)
    ):
        with T.Kernel(blocks, threads=128) as block:
            term = T.alloc_fragment((32, 64), T.float32)
            T.copy(terms[block, :, :], term)
            add_in_turn(total[0, 0], term, ticket_of(block), count[0])

    return tlt.compile(add_up)


def operands(place, blocks):
    terms = place.randn(blocks, 32, 64, dtype=torch.float32).mul(8).exp()
    return terms, torch.zeros_like(terms[0]), terms.new_zeros(1, dtype=torch.int32)


@on("sm_90a", "gpu")
def test_the_sum_has_the_bits_of_one_in_that_order(place):
    blocks = 3000 if place.name == "gpu" else 5
    terms, total, count = operands(place, blocks)
    summing(blocks, lambda block: block)(terms, total, count)
    assert torch.equal(total, sum(terms))


@on("sm_90a")
def test_the_simulator_fails_a_block_that_waits_for_a_later_one(place):
    with pytest.raises(RuntimeError, match="waits for a block that has yet to start"):
        summing(3, lambda block: 2 - block)(*operands(place, 3))


@on("cpu", "gfx942")
def test_other_targets_refuse_them(place):
    with pytest.raises(RuntimeError, match="cannot order atomic adds"):
        summing(3, lambda block: block)(*operands(place, 3))
