"""Fold requests that repeat a growing history into conversations.

A thread is an entry that no other continues, with the entries that it continues. A conversation is the
threads of one session (edits and compaction start new ones), or else one thread. No result depends on the
order of the rows, except which of two identical rows is called the duplicate.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from eagle_train.traffic.arrays import best, find, scramble
from eagle_train.traffic.index import REPLIED, Hashes, Index, Mask, Numbers


@dataclass(frozen=True)
class Folded:
    thread: Numbers
    """For each entry, the longest entry of its thread, or -1 for a duplicate."""
    conversation: Numbers
    """For each entry, its conversation, or -1 for a duplicate. They are numbered in order of appearance."""
    identity: Hashes
    """For each conversation, a hash of its session id or else of its last request."""
    lead: Numbers
    """For each conversation, the thread that names it."""
    turns: Numbers
    """The turns to answer, each once in its conversation."""


def _distinct(index: Index, weight: NDArray[np.float64]) -> Mask:
    entries = index.entries
    wanted = np.bincount(index.entry[index.wanted], minlength=len(entries))
    session, row_id = entries["session"], entries["row_id"]
    # Subtracting 1 wraps "no id" round to the last place.
    unanswered = entries["traits"] & REPLIED == 0
    preferences = -weight, -wanted, session - np.uint64(1), unanswered, row_id - np.uint64(1)
    kept = np.zeros(len(entries), bool)
    kept[best(index.request[index.last], *preferences)] = True
    return kept


def _threads(index: Index, kept: Mask) -> Numbers:
    earlier = kept[index.entry]
    earlier[index.last] = False
    tip = index.history[index.last]
    continued = kept & (find(np.sort(index.history[earlier]), tip) >= 0)
    thread = np.where(kept & ~continued, np.arange(len(kept)), -1)

    earlier &= ~continued[index.entry]
    owner, history = index.entry[earlier], index.history[earlier]
    identity = index.entries["identity"][owner]
    # A request joins a thread of its own session if it can. Some gateways give each request a new session.
    for salt in (scramble(index.entries["session"], 1), np.zeros(len(kept), np.uint64)):
        waiting = np.flatnonzero(continued & (thread < 0))
        if len(waiting):
            keys = history ^ salt[owner]
            choice = best(keys, identity)
            at = find(keys[choice], tip[waiting] ^ salt[waiting])
            thread[waiting] = np.where(at >= 0, owner[choice][at], -1)
    return thread


def _turns(index: Index, conversation: Numbers) -> Numbers:
    """Every logged request, and each turn seen only as history, from the next request that was logged."""
    candidates = np.flatnonzero(index.wanted & (conversation >= 0)[index.entry])
    entry = index.entry[candidates]
    point = index.history[candidates] ^ scramble(conversation.astype(np.uint64), 2)[entry]
    # A request that was logged without its reply may find it in the history of a later one.
    reply_kept = index.reply_kept[candidates]
    useful = reply_kept | (find(np.sort(point[reply_kept]), point) < 0)
    candidates, entry, point = candidates[useful], entry[useful], point[useful]
    distance = index.last[entry] - candidates
    chosen = distance == 0
    chosen[best(point, distance, index.request[candidates])] = True
    return candidates[chosen]


def fold(index: Index, weight: NDArray[np.float64]) -> Folded:
    """`weight` is each entry's: of two equal requests, the heavier is kept."""
    kept = _distinct(index, weight)
    thread = _threads(index, kept)
    session = index.entries["session"]
    identity = np.where(session > 0, session, index.entries["identity"])[thread[kept]]
    identities, first, inverse = np.unique(identity, return_index=True, return_inverse=True)
    order = np.argsort(first)
    conversation = np.full(len(kept), -1)
    conversation[kept] = np.argsort(order)[inverse]
    tips = np.flatnonzero(thread == np.arange(len(kept)))
    lead = tips[best(conversation[tips], index.request[index.last[tips]])]
    return Folded(thread, conversation, identities[order], lead, _turns(index, conversation))
