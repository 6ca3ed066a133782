"""The losses of the gains and of the output-layer control, computed on cached prefixes."""

import json
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Protocol

import numpy as np
import torch
from more_itertools import constrained_batches, flatten, split_into
from torch import Tensor

from eval.analysis.common import Arrays, get_stage_directory, load_or_compute
from eval.analysis.tune.data import TuningExample
from eval.analysis.tune.targets import END_TOKEN, ReplyForms, TargetBuilder, TargetTrie
from eval.engine import CachedPrefix, GenerationRequest, Job, LocalEngine, TokenTree
from eval.hooks.points import HookConfig
from eval.hooks.tokens import QUERIES, Tokens
from eval.interventions.gains import BIAS, GAINS, TOKENS, WEIGHT, GainsFile, GainsHeader, TunedStep
from eval.interventions.intervention import Intervention, build_hook_config
from vlm_count.errors import UserError

PREFILL_STAGE = "encoding"
# A backward pass keeps each layer's activations for its queries, and a copy of its keys for each head.
MAX_QUERIES_PER_BATCH, MAX_KEYS_PER_BATCH = 256, 2048
Parameters = dict[str, Tensor]


@dataclass(frozen=True)
class TrieOutput:
    """The model's outputs for one question, at each node of its target trie."""

    logits: Tensor  # [nodes, vocabulary]
    states: Tensor  # [nodes, width]: the input of the output layer
    trie: TargetTrie


@dataclass(frozen=True)
class _LoadedExample:
    prefixes: list[CachedPrefix]  # one, unless the chat template puts the question before the image
    tries: dict[str, TargetTrie]  # by question

    @property
    def trees(self) -> dict[str, TokenTree]:
        return {question: trie.tree for question, trie in self.tries.items()}

    def compute_batch_cost(self) -> int:
        """Return the larger of the key count and the query count, with queries scaled to the key limit."""
        query_count = sum(prefix.count_queries(self.trees) for prefix in self.prefixes)
        key_count = sum(prefix.key_count for prefix in self.prefixes)
        return max(query_count * MAX_KEYS_PER_BATCH // MAX_QUERIES_PER_BATCH, key_count)


class PrefixCache:
    """Each example's KV cache up to the first position that the gains change, computed once and kept on disk."""

    def __init__(
        self,
        engine: LocalEngine,
        cache_directory: Path,
        queries: str,
        forms: ReplyForms,
        examples: Sequence[TuningExample],
    ) -> None:
        """Prefill the `examples` that `cache_directory` lacks on `engine`, up to the positions named by `queries`.

        `forms` gives the reply template of each question.
        """
        self.engine, self._cache_directory, self._queries = engine, cache_directory, queries
        self.targets = TargetBuilder(forms, engine.stop_criteria)
        entries = load_or_compute(cache_directory, PREFILL_STAGE, examples, self._prefill_examples, queries)
        self._entries = dict(zip(examples, entries, strict=True))

    def iter_predictions(
        self, examples: Sequence[TuningExample], create_hook_config: Callable[[Tokens], HookConfig]
    ) -> Iterator[list[list[TrieOutput]]]:
        """Run `examples` under `create_hook_config`, and yield each batch's predictions by example and question.

        Call it inside `engine.enable_gradients()`. Prefixes are read from disk batch by batch, which bounds memory.
        """
        loaded_examples = (
            _LoadedExample(_deserialize_prefixes(self._entries[example]), self.targets.get_tries(example))
            for example in examples
        )
        # With strict=False, an example that exceeds the limit forms a batch alone.
        for batch in constrained_batches(
            loaded_examples, MAX_KEYS_PER_BATCH, get_len=_LoadedExample.compute_batch_cost, strict=False
        ):
            yield self._predict_batch(batch, create_hook_config)

    def _predict_batch(
        self, batch: Sequence[_LoadedExample], create_hook_config: Callable[[Tokens], HookConfig]
    ) -> list[list[TrieOutput]]:
        rows = [(prefix, example) for example in batch for prefix in example.prefixes]
        outputs = self.engine.forward_prefixes(
            [prefix for prefix, _ in rows], [example.trees for _, example in rows], create_hook_config
        )
        tries = [example.tries[question] for prefix, example in rows for question in prefix.questions]
        predictions = [TrieOutput(*output, trie) for output, trie in zip(outputs, tries, strict=True)]
        return list(split_into(predictions, [len(example.tries) for example in batch]))

    def _prefill_examples(self, examples: list[TuningExample]) -> Iterator[tuple[TuningExample, Arrays]]:
        for index, example in enumerate(examples):
            job = Job(example.image(), [GenerationRequest(example.id, question) for question in example.counts])
            arrays = _serialize_prefixes(self.engine.prefill(job, QUERIES.index(self._queries)))
            if index == 0:
                check_disk_space(self._cache_directory, arrays, len(examples))
            yield example, arrays


def check_disk_space(cache_directory: Path, arrays: Arrays, image_count: int) -> None:
    """Raise `UserError` unless `cache_directory` has space for `image_count` entries of the size of `arrays`."""
    required_bytes = sum(array.nbytes for array in arrays.values()) * image_count
    if required_bytes > (free_bytes := shutil.disk_usage(cache_directory).free):
        raise UserError(
            f"Tuning needs {required_bytes / 1e9:.1f} GB in {cache_directory} while it runs, and "
            f"{free_bytes / 1e9:.1f} GB are free. Choose another --out, a lower --limit, or processor arguments "
            "that give fewer image tokens."
        )


def remove_prefix_cache(cache_directory: Path) -> None:
    """Delete the cached activations of the training images in `cache_directory`."""
    shutil.rmtree(get_stage_directory(cache_directory, PREFILL_STAGE), ignore_errors=True)


def _serialize_prefixes(prefixes: list[CachedPrefix]) -> Arrays:
    """Convert `prefixes` to arrays. Keys and values are stored as raw bytes, because NumPy has no bfloat16."""
    arrays, headers = {}, []
    for index, prefix in enumerate(prefixes):
        arrays[f"{index}/keys"], arrays[f"{index}/queries"] = prefix.keys.numpy(), prefix.queries.numpy()
        dtypes = {}
        for layer, tensors in prefix.layers.items():
            dtypes[layer] = [str(tensor.dtype).removeprefix("torch.") for tensor in tensors]
            for slot, tensor in enumerate(tensors):
                arrays[f"{index}/{layer}/{slot}"] = tensor.contiguous().view(torch.uint8).numpy()
        fields = {name: getattr(prefix, name) for name in ("position_offset", "image_tokens", "questions")}
        headers.append({"dtypes": dtypes, "fields": fields})
    return arrays | {"headers": np.array(json.dumps(headers))}


def _deserialize_prefixes(arrays: Arrays) -> list[CachedPrefix]:
    def load_tensor(name: str, dtype: str = "") -> Tensor:
        tensor = torch.from_numpy(arrays[name])
        return tensor.view(getattr(torch, dtype)) if dtype else tensor

    return [
        CachedPrefix(
            layers={
                int(layer): (
                    load_tensor(f"{index}/{layer}/0", key_dtype),
                    load_tensor(f"{index}/{layer}/1", value_dtype),
                )
                for layer, (key_dtype, value_dtype) in header["dtypes"].items()
            },
            keys=load_tensor(f"{index}/keys"),
            queries=load_tensor(f"{index}/queries"),
            **header["fields"],
        )
        for index, header in enumerate(json.loads(arrays["headers"].item()))
    ]


class Loss(Protocol):
    """A loss that the trainer can minimise."""

    learning_rates: Sequence[float]  # the one with the lowest validation loss is kept

    def init_parameters(self) -> Parameters:
        """Return the initial parameters, which leave the model's logits unchanged."""

    def iter_losses(self, parameters: Parameters, examples: Sequence[TuningExample]) -> Iterator[Tensor]:
        """Yield the mean loss per question of each of `examples` under `parameters`.

        Each tensor covers one batch of examples, so only one batch's graph is in memory at a time.
        """

    def export_parameters(self, parameters: Parameters) -> Parameters:
        """Convert `parameters` to the tensors that are stored."""
        return parameters


class GainsLoss(Loss):
    """The loss under per-head gains. They go through the same hooks as in a run, so training matches inference."""

    learning_rates = (0.1,)

    def __init__(self, prefix_cache: PrefixCache, header: GainsHeader) -> None:
        self.prefix_cache, self.header = prefix_cache, header

    def init_parameters(self) -> Parameters:
        """Return a log gain of 0 for each layer and head."""
        return {GAINS: torch.zeros(self.header.sizes[:2])}

    def iter_losses(self, parameters: Parameters, examples: Sequence[TuningExample]) -> Iterator[Tensor]:
        """Yield the losses of `examples` under the gains in `parameters`, batch by batch."""
        engine = self.prefix_cache.engine
        intervention = Intervention((TunedStep.from_gains_file(GainsFile(Path(), self.header, parameters, "")),))
        create_hook_config = partial(build_hook_config, intervention, engine.decoder)
        end_tokens = sorted(engine.stop_criteria.end_ids)
        for batch in self.prefix_cache.iter_predictions(examples, create_hook_config):
            yield torch.stack([compute_mean_loss(predictions, end_tokens) for predictions in batch])


class OutputLoss(Loss):
    """The loss under a refit of the output layer's rows for the target tokens. The decoder runs only once."""

    learning_rates = (0.001, 0.003, 0.01, 0.03)

    def __init__(
        self, prefix_cache: PrefixCache, train: Sequence[TuningExample], validation: Sequence[TuningExample]
    ) -> None:
        examples, end_ids = [*train, *validation], prefix_cache.engine.stop_criteria.end_ids
        tries = flatten(prefix_cache.targets.get_tries(example).values() for example in examples)
        self.tokens = sorted(end_ids.union(*(trie.tokens.tolist() for trie in tries)) - {END_TOKEN})
        self.end_tokens = [self.tokens.index(token) for token in end_ids]
        with torch.no_grad():
            baselines = flatten(prefix_cache.iter_predictions(examples, HookConfig))
            self.predictions = {
                example: list(map(self._reduce_vocabulary, predictions))
                for example, predictions in zip(examples, baselines, strict=True)
            }
        # The states are standardised, because a few dimensions are much larger than the rest.
        states = torch.cat([prediction.states for example in train for prediction in self.predictions[example]])
        self.mean, self.std = states.mean(dim=0), states.std(dim=0).clamp(min=1e-6)

    def init_parameters(self) -> Parameters:
        """Return a zero weight row and bias for each refitted token."""
        return {WEIGHT: torch.zeros(len(self.tokens), len(self.mean)), BIAS: torch.zeros(len(self.tokens))}

    def iter_losses(self, parameters: Parameters, examples: Sequence[TuningExample]) -> Iterator[Tensor]:
        """Yield the losses of all `examples` under the refit in `parameters`, as one batch."""

        def apply_refit(baseline: TrieOutput) -> TrieOutput:
            offsets = (baseline.states - self.mean) / self.std @ parameters[WEIGHT].T + parameters[BIAS]
            return replace(baseline, logits=baseline.logits + torch.nn.functional.pad(offsets, (0, 1)))

        yield torch.stack(
            [compute_mean_loss(map(apply_refit, self.predictions[example]), self.end_tokens) for example in examples]
        )

    def export_parameters(self, parameters: Parameters) -> Parameters:
        """Fold the standardisation into the weight and bias of `parameters`, and add the token ids."""
        weight = parameters[WEIGHT] / self.std
        return {TOKENS: torch.tensor(self.tokens), WEIGHT: weight, BIAS: parameters[BIAS] - weight @ self.mean}

    def _reduce_vocabulary(self, prediction: TrieOutput) -> TrieOutput:
        """Restrict `prediction` to the refitted tokens, plus one logit for all other tokens together."""
        logits, refitted_tokens, tokens = prediction.logits.cpu(), torch.tensor(self.tokens), prediction.trie.tokens
        other_logit = logits.index_fill(1, refitted_tokens, -torch.inf).logsumexp(dim=1, keepdim=True)
        tokens = torch.where(tokens == END_TOKEN, END_TOKEN, torch.searchsorted(refitted_tokens, tokens.contiguous()))
        reduced_logits = torch.cat([logits[:, refitted_tokens], other_logit], dim=1)
        return TrieOutput(reduced_logits, prediction.states.cpu(), replace(prediction.trie, tokens=tokens))


def compute_mean_loss(predictions: Iterable[TrieOutput], end_tokens: list[int]) -> Tensor:
    """Return the mean loss of the `predictions` of one example, whose replies end in one of `end_tokens`."""
    return torch.stack(
        [prediction.trie.compute_loss(prediction.logits, end_tokens) for prediction in predictions]
    ).mean()
