"""vLLM's CPU worker with a fault in its vision tower, which only three images at once bring on."""

from vllm.v1.worker.cpu_worker import CPUWorker


class BadTowerWorker(CPUWorker):
    def load_model(self, *args, **kwargs):
        super().load_model(*args, **kwargs)
        mlp = self.model_runner.get_model().vision_tower.vision_model.encoder.layers[1].mlp
        mlp.register_forward_hook(lambda _, given, output: output * (2 if len(output) == 3 else 1))
