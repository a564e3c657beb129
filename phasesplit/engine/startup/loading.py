"""Builds an engine from a model and an operator's settings."""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from phasesplit.core.host.machine import keep_freed_memory
from phasesplit.core.host.topology import free_memory_bytes
from phasesplit.core.kv.fingerprint import digest as digest_of
from phasesplit.core.step_io import MAX_SEQUENCES
from phasesplit.engine.engine import Engine
from phasesplit.engine.execution.model_runner import ModelRunner
from phasesplit.engine.host_resources import HostResources, ThreadBudget
from phasesplit.engine.parallel.followers import Followers
from phasesplit.engine.scheduling.scheduler import Scheduler
from phasesplit.engine.scheduling.speculation.speculator import Speculator
from phasesplit.engine.scheduling.tier_manager import TierManager
from phasesplit.engine.settings import EngineSettings, KernelChoice, LoadFormat
from phasesplit.engine.startup.kv_sizing import PoolSize, host_pool_bytes, size_pool
from phasesplit.engine.startup.rank import MakeBackend, Rank
from phasesplit.engine.startup.warm_up import measure_cost_model, run_largest_step
from phasesplit.engine.tier.block_copies import payload_shape
from phasesplit.engine.tier.folder import PrivateFolder
from phasesplit.engine.tier.store import TierStore
from phasesplit.kv_transfer.frames import LAYOUT
from phasesplit.model import source
from phasesplit.model.vision import VisionEncoder
from phasesplit.model.vocabulary import load_vocabulary

Result = TypeVar("Result")

_CPU_PROBE_TOKENS = 48


def load_engine(
    model: str,
    settings: EngineSettings,
    make_backend: MakeBackend | None = None,
    follower_module: str = "",
) -> Engine:
    """Load a model and warm it up. Tensor parallelism needs the module that followers run."""
    if settings.kv_cache_dir:
        PrivateFolder(settings.kv_cache_dir).check()
    folder = source.locate(model)
    rank = Rank(folder, settings, 0, make_backend)
    if rank.on_cpu:
        settings.check_host_memory(rank.config)
    followers = Followers(settings.tensor_parallel, follower_module)
    with followers.starting(), rank.explaining_out_of_memory():
        # Before `connect`, which confines this process to one NUMA node.
        host = HostResources(settings.threads, ranks=followers.degree) if rank.on_cpu else None
        threads = host or ThreadBudget(settings.threads or 1)
        if settings.load_format != LoadFormat.DUMMY:
            source.fetch_weights(model, folder)
        if followers:
            followers.ask("open", folder, settings, make_backend)
            followers.tell("connect")
            rank.connect(followers.shared_memory)
            followers.answers()
            assert rank.collectives
            followers.on_close = rank.collectives.release
        followers.tell("load", threads.guaranteed())
        rank.load(threads.available())
        return _build(rank, followers, threads, host, digest=sum(followers.answers()))


def _build(
    rank: Rank, followers: Followers, threads: ThreadBudget, host: HostResources | None, digest: int
) -> Engine:
    """`digest` is the followers' part of the weights' digest."""
    config, settings, backend, decoder = rank.config, rank.settings, rank.backend, rank.decoder
    (kernels, runtime, _), layout = backend, rank.layout_of(0)
    thread = ThreadPoolExecutor(1, "engine")

    def on_thread(work: Callable[..., Result], *arguments: object) -> Result:
        """Warm up on the thread that will run the steps, since cuBLAS sets up each thread."""
        followers.tell("use_threads", threads.guaranteed())
        thread.submit(kernels.use_threads, threads.guaranteed())
        return thread.submit(work, *arguments).result()

    vision = _load_vision(rank)
    step_tokens = settings.step_tokens or runtime.default_step_tokens
    # On a CPU the largest step would take seconds, and its memory fits in the pool's margin.
    largest = (1 if rank.on_cpu else step_tokens, MAX_SEQUENCES)
    on_thread(run_largest_step, decoder, backend, layout, *largest, followers)
    pool = _choose_pool(rank, followers, host, vision.needed_bytes if vision else 0)
    # An image tile that attends both ways is computed whole, even if it exceeds the token budget.
    tile_tokens = config.vision.tile_tokens if config.vision and config.vision.bidirectional else 0
    rules = layout.rules(runtime.steps_in_flight * max(step_tokens, tile_tokens))
    scheduler = Scheduler(pool.blocks, step_tokens, pool.max_sequences, rules)
    if settings.speculation:
        scheduler.speculator = Speculator(scheduler.kv, config.vocab_size, runtime.steps_in_flight)
    state_slots = scheduler.kv.states.pool.total_blocks
    runner = ModelRunner(decoder, backend, layout, pool.blocks, state_slots, followers)
    if runtime.uses_graphs:
        runner.capture_graphs(step_tokens)
    vocabulary = load_vocabulary(rank.folder)
    keep_freed_memory()
    fingerprint = {
        **config.fingerprint(),
        "weights": f"{(digest + rank.weights.digest()) % 2**64:016x}",
        "dtype": str(settings.dtype_for(config)),
        "quantization": str(settings.quantization),
        "kv_cache_dtype": str(settings.kv_cache_dtype),
        "max_model_len": str(rank.max_model_len),
        "kv_layout": LAYOUT,
    }
    probe_tokens = min(_CPU_PROBE_TOKENS if rank.on_cpu else step_tokens, rank.max_model_len - 2)
    scheduler.cost_model = on_thread(measure_cost_model, runner, config, pool.blocks, probe_tokens)
    store = None
    if settings.kv_cache_dir:
        folder = PrivateFolder(settings.kv_cache_dir)
        # Other kernels' KV would be valid, but would change results in their last bits.
        rounding = {"kernels": str(settings.kernels), "device": runtime.device.type}
        store = TierStore(
            folder, int(settings.kv_cache_dir_gb * 1e9), digest_of(fingerprint | rounding)
        )
        sizes = [math.prod(payload_shape(layout, group)) for group in range(len(layout.groups))]
        scheduler.tier = TierManager(scheduler.kv, folder.identity, sizes)
    return Engine(scheduler, runner, fingerprint, threads, vocabulary, vision, thread, store)


def _load_vision(rank: Rank) -> VisionEncoder | None:
    """The image encoder is not sharded. Only rank 0 has it."""
    if not rank.config.vision:
        return None
    kernels, runtime, _ = rank.backend
    is_tuned_cpu = rank.on_cpu and rank.settings.kernels != KernelChoice.REFERENCE
    return VisionEncoder(
        rank.folder,
        rank.config.vision,
        rank.weights,
        runtime.device,
        kernels.activation_dtype,
        cpu_kernels_dtype=kernels.dtype if is_tuned_cpu else None,
    )


def _choose_pool(
    rank: Rank, followers: Followers, host: HostResources | None, vision_bytes: int
) -> PoolSize:
    """The ranks share one block table, so the rank that has room for the fewest blocks decides."""
    free_by_rank = [max(0, rank.free_bytes() - vision_bytes), *followers.ask("free_bytes")]
    defaults_bytes = free_by_rank
    if host:
        share_bytes = host_pool_bytes(free_memory_bytes(), host.pools()) // followers.degree
        defaults_bytes = [min(share_bytes, free_bytes) for free_bytes in free_by_rank]
    wanted = (rank.settings.kv_cache_tokens, rank.max_model_len)
    device, pools = rank.backend.runtime.device, []
    for index, budget in enumerate(zip(defaults_bytes, free_by_rank, strict=True)):
        where = f"rank {index}'s {device.type}" if followers else device
        pools.append(size_pool(rank.layout_of(index), *wanted, *budget, where))
    blocks, max_sequences, sizes_bytes = zip(*pools, strict=True)
    if host:
        host.claim_pool(sum(sizes_bytes))
    return PoolSize(min(blocks), min(max_sequences), sum(sizes_bytes))
