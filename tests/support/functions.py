"""Functions that users write, for the tests to share. Their arguments broadcast."""

import math
from typing import NamedTuple

import torch
from torch.nn import functional

REACH = 40  # of the relative tables, so that some tiles lie wholly beyond it


def distance(q_idx, kv_idx):
    return (q_idx - kv_idx).clamp(-REACH, REACH) + REACH


def table_of(heads, device):
    return torch.randn(heads, 2 * REACH + 1).bfloat16().float().to(device)


def relative(table, score, b, h, q_idx, kv_idx):
    return score + table[h, distance(q_idx, kv_idx)]


def tangled(table, score, b, h, q_idx, kv_idx):
    """It reads one tensor along both sides and along each, and all its derivatives vary."""
    by_query, by_key = table[h, (q_idx + b) % 7], table[-1 - h, -(kv_idx % 5)]
    return functional.softsign(score) * (2 + by_query) + table[h, distance(q_idx, kv_idx)] + by_key


def capped(cap):
    def softcap(score, b, h, q_idx, kv_idx):
        return cap * torch.tanh(score / cap)

    softcap.cap = abs(cap)  # for the error of the hardware's tanh
    return softcap


def document_ids(batch, length, device):
    return (torch.rand(batch, length) < 2.5 / length).cumsum(1).to(device)


def scattered(ids):
    """A mask that depends on all four indices, with hidden, full and partial tiles."""

    def mask_mod(b, h, q_idx, kv_idx):
        near = (q_idx - kv_idx).abs() < 9 + 20 * h
        return (ids[b, q_idx] == ids[b, kv_idx]) | (near & ((q_idx - kv_idx) % 3 != 1))

    return mask_mod


class Variant(NamedTuple):
    score_mod: object = None
    mask_mod: object = None
    captured: object = None  # `score_mod` takes it first


def variant(name, batch, heads, length, device):
    ids, page = document_ids(batch, length, device), 32
    prefix = torch.randint(length, (batch,)).to(device)
    places = torch.randperm(-(-length // page)).to(device)  # of each page in its sequence
    offset = torch.tensor(17, device=device)

    def alibi(score, b, h, q_idx, kv_idx):
        return score + torch.exp2(-8.0 * (h + 1) / heads) * (kv_idx - q_idx)

    def buckets(table, score, b, h, q_idx, kv_idx):
        far = ((q_idx - kv_idx).abs().clamp(min=8) / 7.5).log() / math.log(16) * 8
        return score + table[h, far.long().clamp(max=7) + 8 * (kv_idx > q_idx)]

    def neighbourhood(b, h, q_idx, kv_idx):
        across, down = q_idx % 20 - kv_idx % 20, q_idx // 20 - kv_idx // 20
        return (across.abs() <= 3) & (down.abs() <= 3)

    return {
        "alibi": Variant(alibi, lambda b, h, i, j: i >= j),
        "softcap": Variant(capped(2.5)),
        "relative": Variant(relative, None, table_of(heads, device)),
        "buckets": Variant(buckets, None, table_of(heads, device)),
        "prefix": Variant(None, lambda b, h, i, j: (i >= j) | (j < prefix[b])),
        "documents": Variant(None, lambda b, h, i, j: (i >= j) & (ids[b, i] == ids[b, j])),
        "neighbourhood": Variant(None, neighbourhood),
        "dilated": Variant(None, lambda b, h, i, j: ((i - j).abs() <= 150) & ((i - j) % 3 == 0)),
        "paged": Variant(
            None, lambda b, h, i, j: places[j // page] * page + j % page <= i + offset
        ),
    }[name]


VARIANTS = "alibi softcap relative buckets prefix documents neighbourhood dilated paged".split()
