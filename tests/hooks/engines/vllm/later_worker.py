"""vLLM's CPU worker as a later release might have it. vLLM loads these as `worker_cls`."""

import dataclasses

import vllm
from vllm.v1.worker.cpu_worker import CPUWorker


class LaterWorker(CPUWorker):
    def load_model(self, *args, **kwargs):
        super().load_model(*args, **kwargs)
        vllm.__version__ = "99.0"


class ReorderingWorker(LaterWorker):
    """It computes rightly, but the batch that it prepares attention for lists its requests backwards."""

    def load_model(self, *args, **kwargs):
        super().load_model(*args, **kwargs)
        runner = self.model_runner
        prepare = runner.prepare_inputs

        def prepare_inputs(*args, **kwargs):
            batch = prepare(*args, **kwargs)
            prepare_attn = runner.prepare_attn

            def once(given):
                runner.prepare_attn = prepare_attn
                return prepare_attn(dataclasses.replace(given, req_ids=given.req_ids[::-1]))

            runner.prepare_attn = once
            return batch

        runner.prepare_inputs = prepare_inputs
