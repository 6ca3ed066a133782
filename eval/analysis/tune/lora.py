"""A PEFT LoRA adapter on the upper half of the decoder: its config, its loss and its files."""

import re
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from eval.analysis.common import Arrays, load_or_compute
from eval.analysis.tune.data import TuningExample
from eval.analysis.tune.loss import PREFILL_STAGE, Loss, Parameters, TrieOutput, check_disk_space, compute_mean_loss
from eval.analysis.tune.targets import ReplyForms, TargetBuilder
from eval.engine import GenerationRequest, Job, LocalEngine
from eval.hooks.generate import override_method
from eval.interventions.tuning import METHOD_FILES
from eval.models.architectures import FAMILIES
from vlm_count.errors import UserError
from vlm_count.files import write_atomically

LORA_RANK, LORA_ALPHA = 8, 16


class LoraAdapter:
    """An adapter for the projections of the upper half of the decoder of `model`, initialised from `seed`.

    Attributes:
        first_layer: The index of the first adapted layer.
        initial_parameters: Those of the untrained adapter, which changes no output.
    """

    def __init__(self, model: Any, seed: int) -> None:
        import peft  # slow to import, and only this method needs it

        if getattr(model, "peft_config", None):
            raise UserError("The model already has a PEFT adapter. Merge that into its base before training LoRA.")
        layers = model.get_decoder().layers
        self.model, self.first_layer = model, len(layers) // 2
        self._config = peft.LoraConfig(
            r=LORA_RANK, lora_alpha=LORA_ALPHA, target_modules=_build_target_pattern(model, self.first_layer)
        )
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            with self.inject_layers():
                self.initial_parameters = {
                    name: weight.detach() for name, weight in model.named_parameters() if weight.requires_grad
                }

    @contextmanager
    def inject_layers(self, parameters: Parameters | None = None) -> Iterator[Any]:
        """Yield the `PeftModel`, with `parameters` if they are given, and restore the caller's model on exit."""
        import peft

        trainable_weights = [weight for weight in self.model.parameters() if weight.requires_grad]
        peft_model = peft.get_peft_model(self.model, deepcopy(self._config))
        try:
            self.assign_parameters(parameters or {})
            yield peft_model
        finally:
            peft_model.unload()
            for weight in trainable_weights:
                weight.requires_grad_(True)

    def assign_parameters(self, parameters: Parameters) -> None:
        """Make the injected layers use `parameters`. A `Parameter` is used without a copy, so it gets gradients."""
        for name, tensor in parameters.items():
            weight = tensor if isinstance(tensor, torch.nn.Parameter) else torch.nn.Parameter(tensor)
            self.model.get_submodule(name.removesuffix(".weight")).weight = weight

    def save_files(self, parameters: Parameters, base_model: str | None, revision: str | None, directory: Path) -> None:
        """Write `parameters` to `directory` as a PEFT adapter of `base_model` at `revision`."""
        with self.inject_layers(parameters) as peft_model, tempfile.TemporaryDirectory() as temporary_directory:
            config = peft_model.active_peft_config
            config.base_model_name_or_path, config.revision = base_model, revision
            peft_model.save_pretrained(temporary_directory, save_embedding_layers=False)
            for name in METHOD_FILES["lora"]:
                with write_atomically(directory / name) as file:
                    file.write(Path(temporary_directory, name).read_bytes())


def _build_target_pattern(model: Any, first_layer: int) -> str:
    """Return a regular expression for the projections from `first_layer` on. Their names also occur in the tower."""
    layers = model.get_decoder().layers
    layers_path = next(path for path, module in model.named_modules() if module is layers)
    names = {
        name
        for layer in layers[first_layer:]
        for name, module in layer.named_modules()
        if isinstance(module, torch.nn.Linear) and name.endswith("_proj")
    }
    if not names:
        raise UserError(f"The decoder of {model.config.model_type} has no linear layer named *_proj for LoRA to adapt.")
    indices = "|".join(map(str, range(first_layer, len(layers))))
    return rf"{re.escape(layers_path)}\.({indices})\.({'|'.join(map(re.escape, sorted(names)))})"


class LoraLoss(Loss):
    """The loss under `adapter`, whose layers must be injected while it is computed.

    The layers below the adapter are frozen, so their output for each of `examples` is computed once on `engine` and
    kept in `cache_directory`. `forms` gives the reply template of each question.
    """

    learning_rates = (0.001,)

    def __init__(
        self,
        engine: LocalEngine,
        adapter: LoraAdapter,
        forms: ReplyForms,
        examples: Sequence[TuningExample],
        cache_directory: Path,
    ) -> None:
        self._engine, self._adapter, self._cache_directory = engine, adapter, cache_directory
        self._targets, self._layers = TargetBuilder(forms, engine.stop_criteria), engine.model.get_decoder().layers
        # A skipped layer would not pass its keys to the layers that share them, or set other state in unknown families.
        is_known_family = engine.model.config.model_type in FAMILIES
        self._start_layer = min([adapter.first_layer, *engine.decoder.kv_producer_layers]) if is_known_family else 0
        entries = load_or_compute(cache_directory, PREFILL_STAGE, examples, self._record_inputs, self._start_layer)
        self._entries = dict(zip(examples, entries, strict=True))

    def init_parameters(self) -> Parameters:
        """Return a copy of the adapter's initial parameters."""
        return {name: torch.nn.Parameter(tensor.clone()) for name, tensor in self._adapter.initial_parameters.items()}

    def iter_losses(self, parameters: Parameters, examples: Sequence[TuningExample]) -> Iterator[Tensor]:
        """Yield the loss of each of `examples` under `parameters`, one example at a time."""
        self._adapter.assign_parameters(parameters)
        end_tokens = sorted(self._engine.stop_criteria.end_ids)
        for example in examples:
            with self._skip_lower_layers(self._entries[example]):
                predictions = self._predict_replies(example)
            yield compute_mean_loss(predictions, end_tokens)[None]

    def _predict_replies(self, example: TuningExample) -> list[TrieOutput]:
        tries = self._targets.get_tries(example)
        job = Job(example.image(), [GenerationRequest(example.id, question) for question in tries])
        outputs = self._engine.forward_job(job, {question: trie.tree for question, trie in tries.items()})
        return [TrieOutput(*output, trie) for output, trie in zip(outputs, tries.values(), strict=True)]

    def _record_inputs(self, examples: list[TuningExample]) -> Iterator[tuple[TuningExample, Arrays]]:
        """Yield the input of the start layer in each pass over each example, as raw bytes of the model's dtype."""
        arrays: dict[str, np.ndarray] = {}

        def record_input(layer: Any, args: tuple[Any, ...]) -> None:
            arrays[str(len(arrays))] = args[0].cpu().contiguous().view(torch.uint8).numpy().copy()

        for index, example in enumerate(examples):
            arrays.clear()
            hook = self._layers[self._start_layer].register_forward_pre_hook(record_input)
            upper_layers = self._layers[self._start_layer + 1 :]
            with hook, self._engine.enable_gradients(), torch.no_grad(), _skip_layers(upper_layers):
                self._predict_replies(example)
            if index == 0:
                check_disk_space(self._cache_directory, arrays, len(examples))
            yield example, dict(arrays)

    @contextmanager
    def _skip_lower_layers(self, recorded_inputs: Arrays) -> Iterator[None]:
        arrays = iter(recorded_inputs.values())

        def restore_input(layer: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
            return torch.from_numpy(next(arrays)).view(args[0].dtype).to(args[0].device), *args[1:]

        hook = self._layers[self._start_layer].register_forward_pre_hook(restore_input)
        with hook, _skip_layers(self._layers[: self._start_layer]):
            yield


@contextmanager
def _skip_layers(layers: Iterable[Any]) -> Iterator[None]:
    with ExitStack() as overrides:
        for layer in layers:
            overrides.enter_context(override_method(layer, "forward", lambda states, *_, **__: states))
        yield
