"""vLLM's CPU worker with three faults. vLLM loads it as `worker_cls`."""

import torch
from vllm.v1.worker.cpu_worker import CPUWorker

LOSES_PREFIX, LOSES_KEY = 101, 102  # the first tokens of the prompts that bring a fault on


class FaultyWorker(CPUWorker):
    def load_model(self, *args, **kwargs):
        super().load_model(*args, **kwargs)
        self._requests = {}
        mlp = self.model_runner.get_model().model.layers[0].mlp
        forward = mlp.forward
        mlp.forward = lambda x: forward(x) * (1.5 if torch.compiler.is_compiling() else 1.0)

    def execute_model(self, schedule):
        cache = self.model_runner.get_model().model.layers[1].self_attn.attn.kv_cache
        # [block, head, K transposed or V, ...]
        halves = cache.view(*cache.shape[:2], 2, -1)
        for new in schedule.scheduled_new_reqs:
            self._requests[new.req_id] = new
            if new.prompt_token_ids[0] == LOSES_PREFIX and new.num_computed_tokens:
                halves[new.block_ids[0][0], :, 1, 3 * 32 : 4 * 32] *= 0.5
        running = schedule.scheduled_cached_reqs
        for name, computed in zip(running.req_ids, running.num_computed_tokens):
            old = self._requests[name]
            if old.prompt_token_ids[0] == LOSES_KEY and computed == len(old.prompt_token_ids) + 1:
                halves[old.block_ids[0][1], :, 0, 2::32] = 0
        return super().execute_model(schedule)
