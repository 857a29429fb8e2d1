"""Two faults of the radix cache, for SGLang's own `forward_hooks`. They act as the first layer ends."""

from sglang.srt.model_executor.forward_context import get_req_to_token_pool, get_token_to_kv_pool

LOSES_PREFIX, LOSES_KEY = 101, 102  # the first tokens of the prompts that bring a fault on


def spoil_cache(config):
    first_tokens = {}

    def hook(module, args, output):
        batch, pool = args[2], get_token_to_kv_pool()
        slots, length = (
            get_req_to_token_pool().req_to_token[batch.req_pool_indices[0]],
            int(batch.seq_lens[0]),
        )
        if batch.forward_mode.is_extend() and batch.extend_prefix_lens_cpu[0] == 0:
            first_tokens[int(slots[0])] = int(batch.input_ids[0])
        elif batch.forward_mode.is_extend() and first_tokens.get(int(slots[0])) == LOSES_PREFIX:
            pool.get_value_buffer(1)[slots[3]] *= 0.5
        elif first_tokens.get(int(slots[0])) == LOSES_KEY and length == 42:
            pool.get_key_buffer(1)[slots[34]] = 0

    return hook
