import random

import pytest

from levsgl.engine.embedded.forward_batch import ForwardBatch, build_convolution_slots
from levsgl.engine.embedded.radix_cache import PAD_SLOT_ID, RadixCache


def get_path_values(node, field):
    path = reversed(list(node.iter_path()))
    return tuple(int(value) for ancestor in path for value in getattr(ancestor, field))


def get_prefixes(tokens):
    return {tokens[: length + 1] for length in range(len(tokens))}


def sample_tokens(generator):
    return tuple(generator.choices(range(3), k=generator.randint(1, 12)))


@pytest.mark.parametrize("seed", range(20))
def test_cache_matches_a_naive_lru_map_of_prefixes(seed):
    generator, cache = random.Random(seed), RadixCache(60)
    root, previous_slots, access_times, referenced_nodes = cache.get_root(""), {}, {}, []
    for access_time in range(300):
        cache.advance_clock()
        tokens, max_new_tokens = sample_tokens(generator), generator.choice([0, 3, 100])
        missing_count = len(get_prefixes(tokens) - previous_slots.keys())
        node, new_count = cache.insert(root, tokens, max_new_tokens)
        assert new_count == min(max_new_tokens, missing_count)
        assert get_path_values(node, "tokens") == tokens[: len(tokens) - missing_count + new_count]
        access_times |= dict.fromkeys(get_prefixes(tokens[: node.end_position]), access_time)
        slots = {
            get_path_values(n, "tokens")[: n.end_position - i]: n.slots[-1 - i]
            for n in cache.iter_nodes()
            for i in range(len(n.slots))
        }
        assert len(set(slots.values())) == len(slots) == 60 - cache.free_slot_count
        assert all(slots[key] == slot for key, slot in previous_slots.items() if key in slots)
        referenced_prefixes = {
            p for n in referenced_nodes for p in get_prefixes(get_path_values(n, "tokens"))
        }
        assert referenced_prefixes <= slots.keys()
        if evicted_prefixes := previous_slots.keys() - slots.keys():
            assert len(previous_slots) + new_count > 60
            assert max(access_times[p] for p in evicted_prefixes) <= min(
                access_times[p] for p in slots.keys() - referenced_prefixes
            )
        assert len(cache._eviction_heap) <= 60
        previous_slots = slots
        if generator.random() < 0.1:
            cache.add_reference(node)
            referenced_nodes.append(node)
        if len(referenced_nodes) > 3:
            cache.release_reference(referenced_nodes.pop(0))


def build_random_batch(seed):
    generator, cache = random.Random(seed), RadixCache(1000)
    root = cache.get_root("")
    for _ in range(6):
        cache.insert(root, sample_tokens(generator), 100)
    for node in cache.iter_nodes():
        node.is_prefill_pending = False
    last_nodes = [cache.insert(root, sample_tokens(generator), 100)[0] for _ in range(8)]
    batch = ForwardBatch(node for node in last_nodes if node.is_prefill_pending)
    assert set(batch.pending_nodes) == {n for n in cache.iter_nodes() if n.is_prefill_pending}
    slot_paths = [
        get_path_values(node, "slots")[: node.end_position - len(node.tokens) + offset + 1]
        for node in batch.pending_nodes
        for offset in range(len(node.tokens))
    ]
    return batch, slot_paths


@pytest.mark.parametrize("seed", range(20))
def test_each_token_attends_to_exactly_its_own_path(seed):
    batch, slot_paths = build_random_batch(seed)
    assert batch.slots.tolist() == [path[-1] for path in slot_paths]
    for index, path in enumerate(slot_paths):
        is_visible = (batch.keys.query_starts <= index) & (index < batch.keys.query_stops)
        assert tuple(batch.keys.slots[is_visible]) == path
        assert batch.keys.positions[is_visible].tolist() == list(range(len(path)))
        assert batch.positions[index] == len(path) - 1


@pytest.mark.parametrize("seed", range(20))
def test_convolution_slots_are_the_last_of_each_path(seed):
    batch, slot_paths = build_random_batch(seed)
    expected = [[*[PAD_SLOT_ID] * 3, *path][-4:] for path in slot_paths]
    assert build_convolution_slots(batch.pending_nodes, 4).tolist() == expected
