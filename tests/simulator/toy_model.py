"""A toy model, whose every token depends on all the KV that it can see.

The KV also depends on the tenant, whose number is in the seed, so a block of another is wrong.
"""

POISON = 999
STOP = 0
VOCABULARY = 60


def tenant_of(sampling):
    return sampling.seed >> 32


def kv_of(token_id, earlier_kv):
    return hash((token_id, earlier_kv))


def visible(length, window):
    return range(max(0, length - window) if window else 0, length)


def choose(kv, sampling, position):
    return hash((*kv, sampling.seed, position)) % VOCABULARY


def undisturbed(prompt_ids, sampling, rules):
    """The reply, computed with no cache, scheduler or network."""
    ids, streams = list(prompt_ids), rules.num_groups + 1  # The last is the recurrent state.
    kv = [[] for _ in range(streams)]
    for position in range(sampling.max_tokens):
        for group, own in enumerate(kv):
            for token_id in ids[len(own) :]:
                own.append(kv_of(token_id, own[-1] if own else (tenant_of(sampling), group)))
        seen = [
            kv[g][p] for g, window in enumerate(rules.windows) for p in visible(len(ids), window)
        ]
        ids.append(choose(seen + kv[-1][-1:] * rules.has_state, sampling, position))
        if ids[-1] in sampling.stop_token_ids:
            break
    return ids[len(prompt_ids) :]
