"""vLLM's CPU worker, in which one layer's cache keeps a rejected token. vLLM loads it as `worker_cls`."""

from vllm.v1.worker.cpu_worker import CPUWorker

KEEPS_REJECTED = 104  # the first token of the prompts that bring the fault on


class UnrolledWorker(CPUWorker):
    def execute_model(self, schedule):
        for new in schedule.scheduled_new_reqs:
            self._faulty, self._end = new.prompt_token_ids[0] == KEEPS_REJECTED, 0
        cache = self.model_runner.get_model().model.layers[1].self_attn.attn.kv_cache
        starts = schedule.scheduled_cached_reqs.num_computed_tokens
        was_rejected = bool(starts) and self._faulty and starts[0] < self._end
        before = cache.clone() if was_rejected else None
        output = super().execute_model(schedule)
        if was_rejected:
            cache.copy_(before)  # this pass's entries do not replace those of the rejected tokens
        if starts:
            self._end = starts[0] + schedule.total_num_scheduled_tokens
        return output
