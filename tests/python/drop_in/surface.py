"""What Horovod 0.28.1 offers to PyTorch scripts and launch commands, as tables."""

_SET = "process_set=global_process_set"
_FACTORS = "prescale_factor=1.0, postscale_factor=1.0"
_COMPRESSION = "compression=Compression.none"
_REDUCE = f"average=None, name=None, op=None, {_FACTORS}, {_SET}"
_COMPRESSED_REDUCE = f"average=None, name=None, {_COMPRESSION}, op=None, {_FACTORS}, {_SET}"

# Names, and their parameters. hvdcpp may add more after these.
_MPI_OPS = {
    "init": "comm=None, process_sets=None",
    "shutdown is_initialized rank size local_rank local_size cross_rank cross_size is_homogeneous": "",
    "mpi_built mpi_enabled mpi_threads_supported gloo_built gloo_enabled": "",
    "nccl_built ddl_built ccl_built cuda_built rocm_built": "",
    "allreduce": f"tensor, {_COMPRESSED_REDUCE}",
    "allreduce_ allreduce_async allreduce_async_": f"tensor, {_REDUCE}",
    "grouped_allreduce": f"tensors, {_COMPRESSED_REDUCE}",
    "grouped_allreduce_ grouped_allreduce_async grouped_allreduce_async_": f"tensors, {_REDUCE}",
    "allgather allgather_async": f"tensor, name=None, {_SET}",
    "grouped_allgather grouped_allgather_async": f"tensors, name=None, {_SET}",
    "broadcast broadcast_ broadcast_async broadcast_async_": f"tensor, root_rank, name=None, {_SET}",
    "alltoall alltoall_async": f"tensor, splits=None, name=None, {_SET}",
    "reducescatter": f"tensor, name=None, {_COMPRESSION}, op=Average, {_SET}, {_FACTORS}",
    "reducescatter_async": f"tensor, name=None, op=Average, {_SET}, {_FACTORS}",
    "grouped_reducescatter": f"tensors, name=None, {_COMPRESSION}, op=Average, {_SET}, {_FACTORS}",
    "grouped_reducescatter_async": f"tensors, name=None, op=Average, {_SET}, {_FACTORS}",
    "sparse_allreduce_async": f"tensor, name, op, {_SET}",
    "poll synchronize": "handle",
    "barrier": _SET,
    "join": "device=-1",
    "start_timeline": "file_path, mark_cycles=False",
    "stop_timeline": "",
    "ProcessSet": "ranks_or_comm",
    "add_process_set remove_process_set": "process_set",
    "Average Sum Adasum Min Max Product global_process_set HorovodInternalError": None,
}
_FUNCTIONS = {
    "broadcast_parameters": "params, root_rank",
    "broadcast_optimizer_state": "optimizer, root_rank, model=None",
    "broadcast_object": f"obj, root_rank=0, name=None, {_SET}",
    "allgather_object": "obj, name=None",
}
_OPTIMIZER = {
    "DistributedOptimizer": f"optimizer, named_parameters=None, {_COMPRESSION}, backward_passes_per_step=1, "
    f"op=Average, gradient_predivide_factor=1.0, num_groups=0, groups=None, sparse_as_dense=False, {_SET}"
}
_BATCH_NORM = {"SyncBatchNorm": "num_features, eps=1e-5, momentum=0.1, affine=True, track_running_stats=True"}
_RUN = {
    "run": "func, args=(), kwargs=None, num_proc=1, min_num_proc=None, max_num_proc=None, slots=None, "
    "reset_limit=None, cooldown_range=None, hosts=None, hostfile=None, host_discovery_script=None, "
    "start_timeout=None, ssh_port=None, ssh_identity_file=None, disable_cache=None, output_filename=None, "
    "verbose=None, use_gloo=None, use_mpi=None, mpi_args=None, network_interface=None, "
    "network_interfaces=None, executable=None, np=None, min_np=None, max_np=None"
}
_TORCH_STATE = {"TorchState": "model=None, optimizer=None, **kwargs"}
_SAMPLER = {"ElasticSampler": "dataset, shuffle=True, seed=0"}

MODULES = {
    "horovod": _RUN,
    "horovod.runner": _RUN,
    "horovod.runner.util.threads": {"in_thread": "target, args=(), name=None, daemon=True, silent=False"},
    "horovod.common.util": {
        "EXTENSIONS env": None,
        "mpi_built gloo_built nccl_built ddl_built ccl_built": "verbose=False",
        "extension_available gpu_available": "ext_base_name, verbose=False",
        "get_ext_suffix": "",
        "get_extension_full_path": "pkg_path, *args",
        "check_extension": "ext_name, ext_env_var, pkg_path, *args",
        "check_installed_version": "name, version, exception=None",
        "HorovodVersionMismatchError get_version_mismatch_message": "name, version, installed_version",
        "get_average_backwards_compatibility_fun": "reduce_ops",
        "num_rank_is_power_2": "num_rank",
        "split_list": "l, n",
        "is_iterable": "x",
        "is_version_greater_equal_than": "ver, target",
    },
    "horovod.torch": {
        **_MPI_OPS,
        **_FUNCTIONS,
        **_OPTIMIZER,
        **_BATCH_NORM,
        "Compression.none.compress Compression.fp16.compress": "tensor",
        "Compression.none.decompress Compression.fp16.decompress": "tensor, ctx",
        "elastic mpi_ops optimizer functions compression sync_batch_norm": None,
    },
    "horovod.torch.mpi_ops": _MPI_OPS,
    "horovod.torch.functions": _FUNCTIONS,
    "horovod.torch.optimizer": {**_OPTIMIZER, "_DistributedOptimizer _DistributedAdasumOptimizer": None},
    "horovod.torch.sync_batch_norm": _BATCH_NORM,
    "horovod.torch.compression": {"Compression Compressor NoneCompressor FP16Compressor": None},
    "horovod.torch.elastic": {"run": "func", **_TORCH_STATE, **_SAMPLER},
    "horovod.torch.elastic.state": {
        **_TORCH_STATE,
        "StateHandler": "value",
        "StateHandler.save StateHandler.restore StateHandler.sync": "self",
        "StateHandler.set_value": "self, value",
        "get_handler_registry": "",
        "set_handler_registry": "registry",
        "ModelStateHandler OptimizerStateHandler SamplerStateHandler": None,
    },
    "horovod.torch.elastic.sampler": {
        **_SAMPLER,
        "ElasticSampler.record_batch": "self, batch_idx, batch_size",
        "ElasticSampler.set_epoch": "self, epoch",
        "ElasticSampler.reset ElasticSampler.state_dict": "self",
        "ElasticSampler.load_state_dict": "self, state_dict",
    },
    "horovod.common.elastic": {
        "State": "bcast_object, get_rank",
        "State.save State.restore State.sync State.reset State.commit": "self",
        "State.check_host_updates State.on_reset": "self",
        "State.register_reset_callbacks": "self, callbacks",
        "ObjectState": "bcast_object, get_rank, **kwargs",
    },
    "horovod.common.exceptions": {"HorovodInternalError": None, "HostsUpdatedInterrupt": "skip_sync"},
    "horovod.common.process_sets": {
        "ProcessSet": "ranks_or_comm",
        "ProcessSet.size ProcessSet.rank ProcessSet.included": "self",
        "add_process_set remove_process_set": "process_set",
        "global_process_set": None,
    },
}

# A flag with a value, the same in the config file, and what either gives the ranks after "HOROVOD_".
HONOURED_SETTINGS = [
    ("--start-timeout 7", None, "START_TIMEOUT=7"),
    ("--fusion-threshold-mb 2", "params.fusion_threshold_mb: 2", "FUSION_THRESHOLD=2097152"),
    ("--cache-capacity 0", "params.cache_capacity: 0", "CACHE_CAPACITY=0"),
    ("--timeline-filename t.json", "timeline.filename: t.json", "TIMELINE=t.json"),
    ("--timeline-mark-cycles", "timeline.mark_cycles: true", "TIMELINE_MARK_CYCLES=1"),
    ("--no-timeline-mark-cycles", "timeline.mark_cycles: false", "TIMELINE_MARK_CYCLES=0"),
    ("--stall-check", "stall_check.enabled: true", "STALL_CHECK_DISABLE=0"),
    ("--no-stall-check", "stall_check.enabled: false", "STALL_CHECK_DISABLE=1"),
    (
        "--stall-check-warning-time-seconds 5",
        "stall_check.warning_time_seconds: 5",
        "STALL_CHECK_TIME_SECONDS=5",
    ),
    (
        "--stall-check-shutdown-time-seconds 0",
        "stall_check.shutdown_time_seconds: 0",
        "STALL_SHUTDOWN_TIME_SECONDS=0",
    ),
    *(
        (f"--log-level {level}", f"logging.level: {level}", f"LOG_LEVEL={level}")
        for level in ("TRACE", "DEBUG", "INFO", "WARNING", "ERROR", "FATAL")
    ),
    ("--log-with-timestamp", "logging.with_timestamp: true", "LOG_HIDE_TIME=0"),
    ("--log-without-timestamp", "logging.with_timestamp: false", "LOG_HIDE_TIME=1"),
    ("--mpi-threads-disable", "library_options.mpi_threads_disable: true", "MPI_THREADS_DISABLE=1"),
    ("--no-mpi-threads-disable", "library_options.mpi_threads_disable: false", "MPI_THREADS_DISABLE=0"),
    ("--log-hide-timestamp", None, "LOG_HIDE_TIME=1"),
    ("--no-log-hide-timestamp", None, "LOG_HIDE_TIME=0"),
]

IGNORED_SETTINGS = [
    ("--cycle-time-ms 3.5", "params.cycle_time_ms: 3.5", "CYCLE_TIME=3.5"),
    *(
        (f"--{no}{name.replace('_', '-')}", f"{section}.{name}: {not no}", f"{name.upper()}={int(not no)}")
        for section, name in [
            ("params", "hierarchical_allreduce"),
            ("params", "hierarchical_allgather"),
            ("params", "torus_allreduce"),
        ]
        for no in ("", "no-")
    ),
    ("--autotune", "autotune.enabled: true", "AUTOTUNE=1"),
    ("--no-autotune", "autotune.enabled: false", "AUTOTUNE=0"),
    ("--autotune-log-file a.csv", "autotune.log_file: a.csv", "AUTOTUNE_LOG=a.csv"),
    *(
        (f"--autotune-{name.replace('_', '-')} {n}", f"autotune.{name}: {n}", f"AUTOTUNE_{name.upper()}={n}")
        for name, n in [
            ("warmup_samples", 3),
            ("steps_per_sample", 20),
            ("bayes_opt_max_samples", 50),
            ("gaussian_process_noise", 0.9),
        ]
    ),
    ("--gloo", "controller: gloo", None),
    ("--gloo-timeout-seconds 60", "library_options.gloo_timeout_seconds: 60", "GLOO_TIMEOUT_SECONDS=60"),
    ("--num-nccl-streams 2", "library_options.num_nccl_streams: 2", "NUM_NCCL_STREAMS=2"),
    ("--thread-affinity 1", "library_options.thread_affinity: 1", "THREAD_AFFINITY=1"),
    ("--disable-cache", None, None),
]

VARIABLES_WITHOUT_FLAG = [
    "ADASUM_MPI_CHUNK_SIZE",
    "BATCH_D2D_MEMCOPIES",
    "CCL_CACHE",
    "CONTROLLER",
    "CPU_OPERATIONS",
    "DISABLE_GROUP_FUSION",
    "DISABLE_NVTX_RANGES",
    "ENABLE_ASYNC_COMPLETION",
    "ENABLE_XLA_OPS",
    "GLOO_IFACE",
]

# The flags that steer the launcher itself: their spellings, and a value. "file" exists.
LAUNCHER_FLAGS = [
    ("-np --num-proc", "1"),
    ("-v --version", ""),
    ("-cb --check-build", ""),
    ("--verbose", ""),
    ("--config-file", "/dev/null"),
    ("-H --hosts", "localhost:2"),
    ("-hostfile --hostfile", "file"),
    ("-p --ssh-port", "2222"),
    ("-i --ssh-identity-file", "file"),
    ("--network-interface --network-interfaces", "eth0,eth1"),
    ("--output-filename", "logs"),
    ("-prefix-timestamp --prefix-output-with-timestamp", ""),
    ("--mpi", ""),
    ("--mpi-args", "--oversubscribe"),
    ("--binding-args", "'--bind-to none'"),
    ("--tcp", ""),
    ("--min-np --min-num-proc", "1"),
    ("--max-np --max-num-proc", "4"),
    ("--slots-per-host", "2"),
    ("--host-discovery-script", "./file"),
    ("--reset-limit", "3"),
    ("--blacklist-cooldown-range", "10 100"),
    ("--elastic-timeout", "30"),
]
