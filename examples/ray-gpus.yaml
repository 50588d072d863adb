# For `omni-cpp serve --ray --language-only --ray-config examples/ray-gpus.yaml`, on up to eight
# GPUs. Each key under a role is an option of Ray's `serve.deployment`.
conversation:
  ray_actor_options: {num_gpus: 1, num_cpus: 4}
  autoscaling_config:
    min_replicas: 2
    max_replicas: 6
    # A call is one ongoing request. Keep this below the calls that one replica admits.
    target_ongoing_requests: 8
    downscale_delay_s: 900
  # A replica that is scaled away keeps its calls for this long.
  graceful_shutdown_timeout_s: 600

encoder:
  # The towers are small, so two replicas share a GPU.
  ray_actor_options: {num_gpus: 0.5, num_cpus: 2}
  autoscaling_config:
    min_replicas: 2
    max_replicas: 4
    target_ongoing_requests: 1
