"""vLLM's CPU worker with the attention backend of a GPU, whose kernels then run in Triton's interpreter.

The CPU's own backend has no int8 cache, and an fp8 one only with AVX-512. vLLM loads this as `worker_cls`.
"""

from vllm.platforms import current_platform
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.worker.cpu_worker import CPUWorker

LOSES_VALUE = 103  # the first token of the prompt that brings a fault on


class TritonWorker(CPUWorker):
    def load_model(self, *args, **kwargs):
        backend = AttentionBackendEnum.TRITON_ATTN.get_path()
        type(current_platform).get_attn_backend_cls = classmethod(lambda *_, **__: backend)
        self._faulty_blocks = {}
        super().load_model(*args, **kwargs)

    def execute_model(self, schedule):
        for new in schedule.scheduled_new_reqs:
            if new.prompt_token_ids[0] == LOSES_VALUE:
                self._faulty_blocks[new.req_id] = new.block_ids[0][0]
        for name in self._faulty_blocks.keys() & schedule.scheduled_cached_reqs.req_ids:
            # [block, head, slot, K then V]
            cache = self.model_runner.get_model().model.layers[1].self_attn.attn.kv_cache
            cache[self._faulty_blocks.pop(name), :, 2, cache.shape[-1] // 2 :] = 0
        return super().execute_model(schedule)
