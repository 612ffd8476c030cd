# Shards a Llama that one GPU cannot train. Pass --num_processes for other than two GPUs.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_machines: 1
num_processes: 2
mixed_precision: "no"  # the harness chooses it from the GPU
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_transformer_layer_cls_to_wrap: LlamaDecoderLayer
  fsdp_reshard_after_forward: true
  fsdp_state_dict_type: FULL_STATE_DICT  # so that every checkpoint is a folder that loads alone
  fsdp_cpu_ram_efficient_loading: false
