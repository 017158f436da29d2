"""How much memory and disk a run needs, from its models' configs alone."""

from dataclasses import dataclass, replace

import torch

from align import algorithms
from align.data.prepare import length_limit
from align.lm.backends import backend_for
from align.lm.budgets import cache_size, logit_cost
from align.lm.weights import four_bit, weight_files
from align.lm.weights.lineage import is_adapter_on, lineage
from align.lm.weights.loading import policy_class, refuse_what_4_bits_rule_out
from align.options.shared import is_none, listed
from align.options.training import Offline, Online
from align.stored.pretrained import Pretrained
from align.system.functions import names_a_function
from align.system.hardware import Hardware
from align.trainers import evidence
from align.trainers.model_size import ModelSize

GIB = 2**30
FP32 = 4  # bytes
ALLOCATOR_OVERHEAD = 1.3  # what an allocator holds, for each byte that a pass asks for
HOST_RUNTIME = 2 * GIB  # Python, torch and CUDA's libraries, in the host's memory
WORKING = "passes, sampling or saving"


@dataclass(frozen=True)
class Estimate:
    """The bytes that each process needs."""

    hardware: Hardware
    held: dict[str, float]  # on the device from start to end, by what they hold
    passes: float  # these three take turns
    sampling: float
    loading_or_saving: float
    host: float  # besides, if the device has memory of its own
    disk: float  # for all the processes together

    @property
    def working(self) -> float:
        return max(self.passes, self.sampling, self.loading_or_saving)

    @property
    def parts(self) -> dict[str, float]:
        return self.held | {WORKING: self.working}

    @property
    def total(self) -> float:
        return sum(self.parts.values())


class Estimator:
    """Finds the sizes of a run's models once, for estimates under several settings."""

    def __init__(self, options: Offline | Online) -> None:
        algorithm = algorithms.find(options.command)
        self.roles = algorithm.trainer_class.roles(options)
        self.trains_on_pairs = algorithm.data == "preferences"
        self.base = Pretrained.find(options.model, options.trust_remote_code)
        if "policy" in self.roles:
            policy_class(self.base)  # refuses a model that cannot write replies
        self.model = ModelSize.of(self.base)
        names = [*listed(options.reward), *listed(options.judge)] if isinstance(options, Online) else []
        found = [Pretrained.find(name, options.trust_remote_code) for name in names if not names_a_function(name)]
        self.reward_models = [(each, ModelSize.of(each)) for each in found]
        self.in_fp32: set[str] = set()  # the names of the models that have turned out to need it
        self.longest: int | None = None  # the most tokens in a prompt and its reply, once the data has been read
        self._runs_on: dict[tuple[str, Hardware, bool], Hardware] = {}  # finding a model's lineage reads its files

    def hardware(self, options: Offline | Online) -> Hardware:
        """Return what the trained model will run on."""
        trained_whole = not options.lora_rank
        asked = replace(Hardware.of(options), shard=options.shard)
        hardware = self._hardware_for(self.base, asked, trained_whole)
        refuse_what_4_bits_rule_out(self.base, hardware, trained_whole)
        return replace(hardware, gradient_checkpointing=options.gradient_checkpointing)

    def _hardware_for(self, model: Pretrained, hardware: Hardware, trained_whole: bool) -> Hardware:
        if model.name in self.in_fp32 and hardware.auto_precision:
            hardware = replace(hardware, dtype=torch.float32)
        key = model.name, hardware, trained_whole
        if key not in self._runs_on:
            self._runs_on[key] = lineage(model, hardware, trained_whole).hardware
        return self._runs_on[key]

    def estimate(self, options: Offline | Online, hardware: Hardware, process_count: int) -> Estimate:
        itemsize = hardware.dtype.itemsize
        shards = process_count if options.shard else 1
        trained = sum(self._trained_weights(options.lora_rank)) / (1 if options.lora_rank else shards)
        bytes_per_trained_weight = FP32
        is_gathered_when_needed = shards > 1 and not options.lora_rank
        if itemsize < FP32 and not is_gathered_when_needed:
            bytes_per_trained_weight += itemsize  # the passes' copy, beside the fp32 master

        backend = backend_for(hardware)
        held = {
            "trained weights": trained * bytes_per_trained_weight,
            "gradients and optimiser": trained * 3 * FP32,  # a gradient and Adam's two moments
            "frozen weights": self._frozen_bytes(options, hardware) / shards,
            "runtime": backend.runtime_bytes,
        }
        on_host = self._loading_or_saving_bytes(options, hardware, shards)
        return Estimate(
            hardware,
            held,
            passes=self._training_pass_bytes(options, hardware, shards),
            sampling=self._sampling_bytes(options, hardware, shards),
            loading_or_saving=on_host if backend.shares_host_memory else 0,
            host=0 if backend.shares_host_memory else HOST_RUNTIME + on_host,
            disk=self._disk_bytes(options, hardware),
        )

    def _trained_weights(self, lora_rank: int | None) -> list[int]:
        """Return how many each role trains. The first role's are the run's result."""
        trained_roles = [role for role in self.roles if role != "reference"]
        if lora_rank:
            return [lora_rank * self.model.lora_weights_per_rank] * len(trained_roles)
        weights = self.model.shape.weights
        return [weights if role == "policy" else weights - self.model.head_weights for role in trained_roles]

    def _frozen_bytes(self, options: Offline | Online, hardware: Hardware) -> float:
        itemsize = hardware.dtype.itemsize
        adapter_bytes = (options.lora_rank or 0) * self.model.lora_weights_per_rank * itemsize
        if options.lora_rank:  # one frozen trunk serves every role
            total = self.model.frozen_bytes(hardware, with_head="policy" in self.roles)
        else:
            references = self.roles.count("reference")
            total = (references * self.model.shape.weights + len(self.roles) * self.model.tower_weights) * itemsize
        for model, size in self.reward_models:
            if options.lora_rank and is_adapter_on(model, self.base, hardware.in_4bit):
                total += adapter_bytes
            else:
                total += size.frozen_bytes(self._hardware_for(model, Hardware.of(options), trained_whole=False))
        return total

    def _replies_per_step(self, options: Offline | Online) -> int:
        if isinstance(options, Online):
            return options.batch_size * options.group_size
        return 2 * options.batch_size if self.trains_on_pairs else options.batch_size

    def _max_length(self, options: Offline | Online) -> int:
        new_tokens = options.max_new_tokens if isinstance(options, Online) else None
        limit = length_limit(options.max_length, self.model.context, new_tokens)
        return min(limit, self.longest or limit)

    def _training_pass_bytes(self, options: Offline | Online, hardware: Hardware, shards: int) -> float:
        shape = self.model.shape
        length = self._max_length(options)
        smallest_pass = length * 3 // 2 if self.trains_on_pairs else length  # a pair shares its prompt, and is whole
        tokens = min(max(hardware.micro_tokens, smallest_pass), self._replies_per_step(options) * length)

        numbers_per_token: float = shape.activations
        if hardware.gradient_checkpointing:  # each layer's input, and the activations of one with their gradients
            numbers_per_token = shape.layers * shape.width + 2 * shape.activations / shape.layers
        if "policy" in self.roles:
            with_logits = (numbers_per_token + shape.vocabulary) / (1 + logit_cost(shape))
            numbers_per_token = max(numbers_per_token, with_logits)

        numbers = tokens * numbers_per_token
        if not options.lora_rank:
            numbers += shape.largest_matrix  # the largest gradient
        if shards > 1:
            numbers += 2 * shape.largest_matrix  # the largest matrix, gathered
        if hardware.in_4bit:
            numbers += self.model.largest_quantisable  # unpacked
        return ALLOCATOR_OVERHEAD * hardware.dtype.itemsize * numbers

    def cache_bytes(self, options: Offline | Online, hardware: Hardware) -> tuple[float, float]:
        """Return the most that the sampler's cache takes, and what one reply does."""
        if isinstance(options, Online):
            rows, length = max(self._replies_per_step(options), 32), self._max_length(options)
        elif "policy" in self.roles and not is_none(options.eval_data):  # the replies before and after
            rows, length = evidence.REPLIES, self._max_length(options) + evidence.MOST_TOKENS
        else:
            return 0, 0
        shape = self.model.shape
        row_bytes = length * shape.cache_numbers * hardware.dtype.itemsize + shape.state_bytes
        most_tokens, bytes_per_token = cache_size(shape, hardware.micro_tokens, hardware)
        return min(max(most_tokens * bytes_per_token, row_bytes), rows * row_bytes), row_bytes

    def _sampling_bytes(self, options: Offline | Online, hardware: Hardware, shards: int) -> float:
        needed, _ = self.cache_bytes(options, hardware)
        if not needed:
            return 0
        model = self.model
        itemsize = hardware.dtype.itemsize
        reading_prompts = hardware.micro_tokens * model.shape.activations / model.shape.layers
        needed += itemsize * (reading_prompts + (model.largest_quantisable if hardware.in_4bit else 0))
        if shards > 1:
            needed += model.weights * itemsize  # each process samples from the whole model
        layers = 0 if hardware.in_4bit else model.weights - model.embedding_weights
        return needed + backend_for(hardware).prepacked_bytes(layers * itemsize, model.embedding_weights * itemsize)

    def _loading_or_saving_bytes(self, options: Offline | Online, hardware: Hardware, shards: int) -> float:
        """Return the most that either takes of the host's memory, beyond the weights that stay."""
        model = self.model
        on_the_host = backend_for(hardware).shares_host_memory
        if hardware.in_4bit:
            packing = four_bit.PACKING_BYTES * model.largest_quantisable if on_the_host else 0
            return max(packing, 0 if on_the_host else 2 * (model.stacked_weights + model.shape.largest_matrix))
        if on_the_host and not options.lora_rank and shards == 1:
            return 0  # the masters are saved from where they lie
        largest_part = max(model.shape.largest_matrix, model.shape.weights / model.shape.layers)
        one_file = min(FP32 * model.weights, max(weight_files.FILE_BYTES, FP32 * largest_part))
        if on_the_host:
            return one_file
        outside_layers = FP32 * (model.embedding_weights + model.head_weights) if shards > 1 else 0
        return max(one_file, 2 * model.stacked_weights + outside_layers)

    def _disk_bytes(self, options: Offline | Online, hardware: Hardware) -> float:
        """A checkpoint stays until the next is whole, and the last one until the model is."""
        trained = self._trained_weights(options.lora_rank)
        checkpoint = 3 * FP32 * sum(trained)  # the masters and Adam's two moments
        best = FP32 * trained[0]
        merged = FP32 * self.model.weights if options.lora_rank and not hardware.in_4bit else 0
        return checkpoint + best + max(checkpoint, best + merged)
